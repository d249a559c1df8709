"""`vllm-tppad verify`: run the real engine at two tensor-parallel sizes and compare what they compute."""

import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vllm_tppad import nogpu
from vllm_tppad.cli import common, footprint, models
from vllm_tppad.cli.checkpoint import Checkpoint
from vllm_tppad.cli.common import Failure, size

QUESTION = "The capital of France is"
PASSAGE = (
    "Three porters had to carry eight crates up to the observatory, and eight does not divide by three. "
    "The youngest proposed adding an empty crate, so that each would have the same number. The eldest said "
    "that nobody should climb a hill with an empty box. So on Monday she took two and the others three, on "
    "Tuesday the turn passed on, and by the end of the week their backs ached equally. The astronomer, who "
    "only counted lenses, found 8 x 12 = 96 of them every evening and never learned who had carried which."
)


def verify(
    name: common.ModelName,
    tp: Annotated[int, common.TP],
    against_tp: Annotated[
        int, typer.Option(callback=common.gpu_count, metavar="N", help="The size to compare with.")
    ] = 1,
    layers: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Fetch and run only the first N layers.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(case_sensitive=False, help="By default float32 on CPU ranks, the model's own on GPUs."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="By default 1e-4 in float32, else twice the rounding noise.")
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use CPU ranks even if there are enough GPUs.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the model's own code.")
    ] = False,
    revision: common.Revision = None,
    verbose: common.Verbose = False,
) -> None:
    """Run a model at TP N and at one rank, and compare the outputs.

    It runs on GPUs if there are enough, else on CPU ranks. Exits with 0 if the outputs match,
    1 if they do not, and 2 if they could not be compared.
    """
    from vllm_tppad.cli import compare
    from vllm_tppad.nogpu import engine

    if tp == against_tp:
        raise Failure(f"-tp and --against-tp are both {tp}, which leaves nothing to compare.")
    sizes, found = (against_tp, tp), [] if cpu else common.local_gpus()
    on_gpus = len(found) >= max(sizes)
    options: dict[str, Any] = {
        **engine.DEFAULTS,
        "dtype": dtype or ("auto" if on_gpus else "float32"),
        "block_size": None if on_gpus else engine.DEFAULTS["block_size"],
        "trust_remote_code": trust_remote_code,
        "language_model_only": True,
    }
    with (
        models.resolve(name, revision) as model,
        common.launch(None if on_gpus else nogpu.CPU, verbose) as launcher,
        tempfile.TemporaryDirectory() as folder,
    ):
        checkpoint = Checkpoint(model, layers, Path(folder))
        with common.progress() as step:
            step("Importing vLLM and sizing the model")
            (needs,) = launcher.run(footprint.measure, 1, checkpoint.folder, tp, options)
        if on_gpus:
            needs.require_gpus(min(sizes), found[0][1])
        else:
            needs.require_host(max(sizes))
        checkpoint.fetch_weights()
        where = (
            f"{found[0][0]} GPUs" if on_gpus else "CPU ranks" + ("" if cpu else f" (GPUs here: {len(found)})")
        )
        print(
            f"Running {f'the first {layers} layers of ' if layers else ''}{name} in {needs.dtype} on {where}."
        )
        print(
            needs.layout or f"Stock vLLM splits it evenly at TP {tp}, so the plugin lays nothing out.",
            flush=True,
        )
        prompts = (QUESTION, PASSAGE) if checkpoint.has_tokenizer else engine.PROMPTS
        options |= checkpoint.options
        options |= {
            "kv_cache_memory_bytes": needs.kv_bytes,
            "skip_tokenizer_init": not checkpoint.has_tokenizer,
        }
        runs = {}
        with common.progress() as step:
            for ranks in sizes:
                step(f"Running TP {ranks}")
                noisy = ranks == against_tp and needs.dtype != "float32"
                (runs[ranks],) = launcher.run(
                    compare.run, 1, folder, prompts, options | {"tensor_parallel_size": ranks}, noisy
                )

    results = {ranks: run.result for ranks, run in runs.items()}
    print(f"\nPrompt: {prompts[0]!r}")
    for ranks, result in results.items():
        print(f"  TP {ranks}: {result.texts[0] or result.tokens[0]!r}")
    common.print_table(
        ("TP", "Rank", "Weights", f"KV tokens in {size(needs.kv_bytes)}"),
        (
            (ranks, rank, size(weights), f"{result.kv_tokens:,}")
            for ranks, result in results.items()
            for rank, weights in enumerate(result.weight_bytes)
        ),
    )
    matches, evidence = compare.judge(runs[against_tp], runs[tp], tolerance)
    print(evidence, flush=True)
    if not matches:
        raise Failure(f"Mismatch: TP {tp} does not compute what TP {against_tp} does.", code=1)
    print(f"TP {tp} matches TP {against_tp}.")
