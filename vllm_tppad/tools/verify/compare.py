"""Decide whether two runs agree.

In float32 they must give the same tokens. In lower precision a correct split rounds its sums differently
and may pick other tokens, so there only fixed tokens count, against the noise that such rounding causes.
"""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from vllm_tppad.layout import messages
from vllm_tppad.nogpu import engine
from vllm_tppad.patches import corrections, records
from vllm_tppad.tools.verify.footprint import Footprint

if TYPE_CHECKING:
    from torch import Tensor, nn
    from vllm.v1.worker.gpu_worker import Worker

FLOAT32_TOLERANCE = 1e-4
NOISE_MULTIPLE = 2
NEW_TOKENS = 12


@dataclass(frozen=True)
class Run:
    result: engine.Result
    noise: float | None  # how far rounding alone moves a fixed token's log-probability, on average
    corrections: list[str]


def run(
    model: str,
    prompts: Sequence[engine.Prompt],
    pickled: bytes,
    needs: Footprint,
    tp: int,
    is_reference: bool,
) -> Run:
    """In a launcher's process: complete the prompts. A reference that rounds also measures its noise."""
    options = pickle.loads(pickled) | {"tensor_parallel_size": tp, "kv_cache_memory_bytes": needs.kv_bytes}
    llm = engine.start(model, **(engine.unsplit(options) if is_reference else options))
    result = engine.generate(llm, prompts, NEW_TOKENS)
    noted = list(dict.fromkeys(change for rank in llm.collective_rpc(_corrections) for change in rank))
    if not (is_reference and any(llm.collective_rpc(_rounds_coarsely))):
        return Run(result, None, noted)
    llm.apply_model(_disturb_rounding)
    again = engine.generate(llm, prompts, max_tokens=1)
    return Run(result, fmean(engine.gaps(result.prompt_logprobs, again.prompt_logprobs)), noted)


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


def _corrections(worker: object) -> list[str]:
    return corrections.noted + [messages.kept_whole(plan) for plan in records.plans if plan.whole]


def _rounds_coarsely(worker: "Worker") -> bool:
    """Whether anything is rounded to 16 bits or fewer on the way: activations, or the KV cache."""
    import torch
    from vllm.platforms import current_platform

    # A kernel that keeps its weights in 8 bits quantizes its inputs. Those that do not, pack them into words.
    weights = (each for name, each in worker.get_model().named_parameters() if name.endswith("weight"))
    quantizes_inputs = any(weight.dtype in (torch.float8_e4m3fn, torch.int8) for weight in weights)
    return (
        worker.model_config.dtype != torch.float32
        or worker.cache_config.cache_dtype != "auto"
        or (quantizes_inputs and not current_platform.is_cpu())
    )


def _disturb_rounding(model: "nn.Module") -> None:
    """Move each sum that ranks share by up to one unit in its last place, alike on every rank."""
    import torch
    from vllm.model_executor.layers.linear import RowParallelLinear

    random = torch.Generator().manual_seed(0)

    def disturb(layer: object, inputs: object, output: "Tensor | tuple[Tensor, Tensor | None]") -> None:
        total = output[0] if isinstance(output, tuple) else output
        error = torch.empty(total.shape, device="cpu").uniform_(-1, 1, generator=random)
        # In float32 the error has to be large enough to move 8-bit numbers.
        dtype = torch.bfloat16 if total.dtype == torch.float32 else total.dtype
        total.copy_(total * (1 + error.to(total.device) * torch.finfo(dtype).eps))

    for layer in model.modules():
        if isinstance(layer, RowParallelLinear):
            layer.register_forward_hook(disturb)
