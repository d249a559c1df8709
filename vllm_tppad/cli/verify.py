"""`vllm-tppad verify`: run the real engine at two tensor-parallel sizes and compare what they compute."""

import tempfile
from pathlib import Path
from typing import Annotated, Literal

import typer

from vllm_tppad.cli import common
from vllm_tppad.tools import machine, models
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.text import size


def verify(
    context: typer.Context,
    name: common.ModelName,
    tp: Annotated[int, common.TP],
    against_tp: Annotated[
        int, typer.Option(callback=machine.gpu_count, metavar="N", help="The size to compare with.")
    ] = 1,
    layers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Fetch and run only the first N layers.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(case_sensitive=False, help="By default the model's own on GPUs, else float32."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="By default 1e-4 in float32, else twice the rounding noise.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use CPU ranks even if there are enough GPUs.")] = False,
    simulate: Annotated[
        str | None, typer.Option(metavar="GPU", help="Run vLLM's code for this GPU, on the host.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Run a model at TP N and at one rank, and compare the outputs.

    It runs on GPUs if there are enough, else on CPU ranks. Any other flags are those of `vllm serve`.
    Exits with 0 if the outputs match, 1 if they do not, and 2 if they could not be compared.
    """
    from vllm_tppad.tools.verify import compare, run
    from vllm_tppad.tools.verify.checkpoint import Checkpoint

    if tp == against_tp and not context.args:
        raise Failure(f"-tp and --against-tp are both {tp}, which leaves nothing to compare.")
    venue = run.choose_venue(cpu, simulate, max(tp, against_tp))
    with (
        models.resolve(name, revision) as model,
        machine.launch(venue.platform, verbose) as launcher,
        tempfile.TemporaryDirectory() as folder,
    ):
        checkpoint = Checkpoint(model, layers, Path(folder))
        with common.progress() as step:
            step("Importing vLLM and sizing the model")
            verification = run.Verification(
                launcher, venue, checkpoint, tp, against_tp, context.args, dtype, trust_remote_code
            )
        checkpoint.fetch_weights()
        needs, part = verification.footprint, f"the first {layers} layers of " if layers else ""
        print(f"Running {part}{name} in {needs.dtype} on {venue.description}.")
        print(
            needs.layout or f"Stock vLLM splits it evenly at TP {tp}, so the plugin lays nothing out.",
            flush=True,
        )
        with common.progress() as step:
            reference, split = verification.run(step)

    for change in split.corrections:
        print(change)
    results = (against_tp, reference.result), (tp, split.result)
    print(f"\nPrompt: {verification.prompts[0]!r}")
    for ranks, result in results:
        print(f"  TP {ranks}: {result.texts[0] or result.tokens[0]!r}")
    common.print_table(
        ("TP", "Rank", "Weights", f"KV tokens in {size(needs.kv_bytes)}"),
        (
            (ranks, rank, size(weights), f"{result.kv_tokens:,}")
            for ranks, result in results
            for rank, weights in enumerate(result.weight_bytes)
        ),
    )
    matches, evidence = compare.judge(reference, split, tolerance)
    print(evidence, flush=True)
    if not matches:
        raise Failure(f"Mismatch: TP {tp} does not compute what TP {against_tp} does.", code=1)
    print(f"TP {tp} matches TP {against_tp}.")
