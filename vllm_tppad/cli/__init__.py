"""The `vllm-tppad` command. Each subcommand imports what is slow only when it runs."""

import sys

import typer

from vllm_tppad.cli import check, plan, verify
from vllm_tppad.cli.common import Failure, one_line

app = typer.Typer(
    help="Find out how best to run a model on N GPUs, whether it starts, and whether its outputs hold.",
    add_completion=False,
    rich_markup_mode=None,
)
for command in (plan.plan, check.check, verify.verify):  # each passes the flags that it does not know to vLLM
    app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(command)


def main(arguments: list[str] | None = None) -> int:
    """Returns 0 for yes, 1 for no, and 2 if the question could not be answered."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return (
            typer.main.get_command(app).main(arguments or ["--help"], "vllm-tppad", standalone_mode=False)
            or 0
        )
    except typer.Abort:
        return 130
    except Exception as error:
        if "--verbose" in arguments:
            import traceback

            traceback.print_exc()
        print(f"vllm-tppad: {one_line(error)}", file=sys.stderr)
        return error.code if isinstance(error, Failure) else 2
