"""`vllm-tppad verify`: run the real engine at two tensor-parallel sizes and compare what they compute."""

import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vllm_tppad import gpus, nogpu
from vllm_tppad.cli import common, footprint, models, serve_flags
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
    context: typer.Context,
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
    from vllm_tppad.cli import compare
    from vllm_tppad.nogpu import engine

    if tp == against_tp and not context.args:
        raise Failure(f"-tp and --against-tp are both {tp}, which leaves nothing to compare.")
    found = common.local_gpus()
    platform, where = _choose_platform(cpu, simulate, max(tp, against_tp), found)
    with (
        models.resolve(name, revision) as model,
        common.launch(platform, verbose) as launcher,
        tempfile.TemporaryDirectory() as folder,
    ):
        checkpoint = Checkpoint(model, layers, Path(folder))
        defaults: dict[str, Any] = {
            **engine.DEFAULTS,
            **checkpoint.options,
            "dtype": dtype or ("float32" if platform else "auto"),
            "block_size": engine.DEFAULTS["block_size"] if platform == nogpu.CPU else None,
            "kv_cache_memory_bytes": None,
            "trust_remote_code": trust_remote_code,
            "language_model_only": True,
            "skip_tokenizer_init": not checkpoint.has_tokenizer,
        }
        with common.progress() as step:
            step("Importing vLLM and sizing the model")
            (options,) = launcher.run(serve_flags.engine_options, 1, folder, context.args, defaults)
            (needs,) = launcher.run(footprint.measure, 1, checkpoint.folder, tp, options)
        ranks = needs.workers * needs.replicas
        if platform:
            needs.require_host(max(ranks, against_tp))
        elif ranks > len(found):
            raise Failure(
                f"These flags need {ranks} GPUs, and there are {len(found)}. Pass --simulate or --cpu."
            )
        else:
            needs.require_gpus(min(tp, against_tp), found[0][1])
        checkpoint.fetch_weights()
        print(
            f"Running {f'the first {layers} layers of ' if layers else ''}{name} in {needs.dtype} on {where}."
        )
        print(
            needs.layout or f"Stock vLLM splits it evenly at TP {tp}, so the plugin lays nothing out.",
            flush=True,
        )
        prompts = (QUESTION, PASSAGE) if checkpoint.has_tokenizer else engine.PROMPTS
        with common.progress() as step:
            step(f"Running TP {against_tp}")
            (reference,) = launcher.run(compare.run, 1, folder, prompts, options, needs, against_tp, True)
            step(f"Running TP {tp}")
            # An engine without a server has data parallelism only as one process for each rank.
            processes = ranks if needs.replicas > 1 else 1
            split, *_ = launcher.run(compare.run, processes, folder, prompts, options, needs, tp, False)

    for change in split.corrections:
        print(change)
    results = (against_tp, reference.result), (tp, split.result)
    print(f"\nPrompt: {prompts[0]!r}")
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


def _choose_platform(
    cpu: bool, simulate: str | None, ranks: int, found: list[tuple[str, int | None]]
) -> tuple[str | None, str]:
    """The launcher's platform, which is None for real GPUs, and how to say it."""
    if cpu and simulate is not None:
        raise Failure("--cpu and --simulate are two ways to run without GPUs. Choose one.")
    if simulate is not None:
        gpu = gpus.find(simulate)
        return nogpu.SIMULATED + gpu.name, f"simulated {gpu.name} GPUs"
    if cpu:
        return nogpu.CPU, "CPU ranks"
    if len(found) < ranks:
        return nogpu.CPU, f"CPU ranks (GPUs here: {len(found)})"
    return None, f"{found[0][0]} GPUs"
