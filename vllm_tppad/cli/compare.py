"""Decide whether two runs agree.

In float32 they must give the same tokens. In lower precision a correct split rounds its sums differently
and may pick other tokens, so there only fixed tokens count, against the noise that such rounding causes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vllm_tppad.nogpu import engine

FLOAT32_TOLERANCE = 1e-4
NOISE_MULTIPLE = 2
NEW_TOKENS = 12


@dataclass(frozen=True)
class Run:
    result: engine.Result
    noise: float | None  # how far rounding alone moves a fixed token's log-probability, on average


def run(model: str, prompts: Sequence[engine.Prompt], options: dict[str, Any], measure_noise: bool) -> Run:
    """In a launcher's process: complete the prompts, then score them again with rounding disturbed."""
    llm = engine.start(model, **options)
    result = engine.generate(llm, prompts, NEW_TOKENS)
    if not measure_noise:
        return Run(result, None)
    llm.apply_model(_disturb_rounding)
    again = engine.generate(llm, prompts, max_tokens=1)
    return Run(result, fmean(engine.gaps(result.prompt_logprobs, again.prompt_logprobs)))


def judge(reference: Run, other: Run, tolerance: float | None = None) -> tuple[bool, str]:
    """Whether the runs agree, and the figures that show it."""
    a, b = reference.result, other.result
    fixed = engine.gaps(a.prompt_logprobs, b.prompt_logprobs)
    if reference.noise is None:
        tolerance = FLOAT32_TOLERANCE if tolerance is None else tolerance
        same = a.tokens == b.tokens
        largest = engine.difference(a, b) if same else max(fixed)
        return same and largest <= tolerance, (
            f"{'The same' if same else 'Different'} greedy tokens. "
            f"Largest difference in a log-probability: {largest:.2g} (tolerance {tolerance:g})."
        )
    tolerance = NOISE_MULTIPLE * reference.noise if tolerance is None else tolerance
    return fmean(fixed) <= tolerance < float("inf"), (
        f"Difference in the log-probabilities of {len(fixed)} fixed tokens: largest {max(fixed):.2g}, "
        f"mean {fmean(fixed):.2g}.\n"
        f"Rounding alone gives a mean of {reference.noise:.2g} (tolerance {tolerance:.2g})."
    )


def _disturb_rounding(model: Any) -> None:
    """Move each sum that ranks share by up to one unit in its last place, alike on every rank."""
    import torch
    from vllm.model_executor.layers.linear import RowParallelLinear

    random = torch.Generator().manual_seed(0)

    def disturb(layer: object, inputs: object, output: Any) -> None:
        total = output[0] if isinstance(output, tuple) else output
        error = torch.empty(total.shape, device="cpu").uniform_(-1, 1, generator=random)
        total.copy_(total * (1 + error.to(total.device) * torch.finfo(total.dtype).eps))

    for layer in model.modules():
        if isinstance(layer, RowParallelLinear):
            layer.register_forward_hook(disturb)
