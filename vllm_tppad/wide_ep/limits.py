"""Meet DeepEP's limits, or refuse, before any weight is read."""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

from vllm import envs

from vllm_tppad.corrections import note
from vllm_tppad.errors import Refused
from vllm_tppad.patches.seams import Seams
from vllm_tppad.wide_ep import deepep
from vllm_tppad.wide_ep.ranks import all2all_in_use, ep_size

QUEUE_DEPTH = "NVSHMEM_QP_DEPTH"
INSTALL = (
    "Use vLLM's container image, or build DeepEP with tools/ep_kernels/install_python_libraries.sh "
    "from vLLM's repository."
)
# The methods of `deep_ep.Buffer` that vLLM calls, with the keywords that older releases lack.
BUFFER_API: dict[str, dict[str, tuple[str, ...]]] = {
    deepep.LOW_LATENCY: {
        "__init__": ("allow_mnnvl", "explicitly_destroy", "enable_shrink"),
        "get_low_latency_rdma_size_hint": (),
        "low_latency_dispatch": ("round_scale", "use_ue8m0"),
        "low_latency_combine": ("zero_copy", "out"),
    },
    deepep.HIGH_THROUGHPUT: {
        "__init__": ("explicitly_destroy",),
        "get_dispatch_layout": (),
        "dispatch": (),
        "combine": (),
    },
}
LATENT_WIDTHS = ("moe_latent_size", "routed_expert_hidden_size")  # experts narrower than the model

seams = Seams()
_our_depth: str | None = None  # so that a second engine does not take our value for the user's


def apply_to(parallel: Any) -> bool:
    """Whether tokens travel by DeepEP. ROCm's port is other source, with other limits."""
    from vllm.platforms import current_platform

    return all2all_in_use(parallel) in deepep.BACKENDS and not current_platform.is_rocm()


def check_config(config: Any) -> None:
    """Check the model and its draft from their configs, before any worker starts."""
    parallel, ranks = config.parallel_config, ep_size(config.parallel_config)
    for model in (config.model_config, getattr(config.speculative_config, "draft_model_config", None)):
        if model is None or not model.is_moe:
            continue
        experts = model.get_num_experts() + parallel.eplb_config.num_redundant_experts
        widths = (getattr(model.hf_text_config, name, None) for name in LATENT_WIDTHS)
        exchange = describe(
            parallel.all2all_backend,
            model.dtype,
            ranks=ranks,
            experts=experts + deepep.spare_experts(experts, ranks),
            top_k=model.get_num_experts_per_tok(),
            hidden=next(filter(None, widths), model.get_hidden_size()),
            tokens=config.scheduler_config.max_num_batched_tokens,
        )
        # A node that only serves the API needs no DeepEP.
        meet(exchange, *(library_problems(exchange.backend) if parallel.data_parallel_size_local else ()))


@seams.wrap("vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__")
def check_layer(original: Callable[..., None], self: Any) -> None:
    """Check again with the layer's own sizes, in the worker: Ray does not pass NVSHMEM's variables on."""
    from vllm.platforms import current_platform

    original(self)
    parallel = self.moe_parallel_config
    in_use = parallel.use_all2all_kernels and parallel.all2all_backend in deepep.BACKENDS
    if not in_use or current_platform.is_rocm():
        return
    exchange = describe(
        parallel.all2all_backend,
        self.in_dtype,
        ranks=parallel.ep_size,
        experts=self.num_experts,
        top_k=self.experts_per_token,
        hidden=self.hidden_dim,
        tokens=self.max_num_tokens,
    )
    meet(exchange)
    if exchange.backend == deepep.LOW_LATENCY and exchange.capacity != exchange.tokens:
        self.max_num_tokens = exchange.capacity
        note(
            f"DeepEP's buffers hold {exchange.capacity} tokens a rank, to fill whole row tiles. "
            f"A step still has at most {exchange.tokens}."
        )


@seams.wrap("vllm.distributed.device_communicators.all2all:DeepEPAll2AllManagerBase.__init__")
def check_nodes(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    """Each run of 8 ranks opens the others' memory. Only the workers know where they were placed."""
    from vllm.distributed import parallel_state
    from vllm.platforms import current_platform

    original(self, *args, **kwargs)
    nvlink_spans_nodes = (
        envs.VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL or envs.VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE
    )
    shares_memory = envs.VLLM_DEEPEP_BUFFER_SIZE_MB > 0
    if not (self.internode and shares_memory) or nvlink_spans_nodes or current_platform.is_rocm():
        return
    for first in range(0, self.world_size, deepep.NODE_RANKS):
        together = parallel_state.in_the_same_node_as(self.tcp_store_group or self.cpu_group, first)
        if not all(run := together[first : first + deepep.NODE_RANKS]):
            raise Refused(
                f"DeepEP needs expert-parallel ranks {first} to {first + len(run) - 1} on one node, and "
                f"only {sum(run)} of them are. Put 8 ranks on each node (--data-parallel-size-local), or set "
                "VLLM_DEEPEP_LOW_LATENCY_USE_MNNVL=1 if NVLink joins the nodes, "
                f"or pass --all2all-backend {deepep.V2}."
            )


@seams.wrap("vllm.distributed.device_communicators.all2all:DeepEPLLAll2AllManager._make_all2all_kwargs")
def drop_nvlink_buffer(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """The low-latency kernels never use it, and freeing it takes a barrier that these sizes do not have."""
    from vllm.platforms import current_platform

    options = original(self, *args, **kwargs)
    if deepep.can_free_nvlink_buffer(self.world_size) or current_platform.is_rocm():
        return options
    return options | {"num_nvl_bytes": 0}


def describe(backend: str, dtype: object, **sizes: Any) -> deepep.Exchange:
    return deepep.Exchange(
        backend,
        dtype=str(dtype).removeprefix("torch."),
        nvlink_mib=envs.VLLM_DEEPEP_BUFFER_SIZE_MB,
        one_domain=envs.VLLM_DEEPEP_HIGH_THROUGHPUT_FORCE_INTRA_NODE,
        **sizes,
    )


def meet(exchange: deepep.Exchange, *other_problems: str) -> None:
    """Refuse with every problem at once, or deepen NVSHMEM's queues if they need it."""
    global _our_depth
    depth = os.environ.get(QUEUE_DEPTH, "").strip()
    users_own = depth not in ("", _our_depth)
    low_latency = exchange.backend == deepep.LOW_LATENCY

    problems = [*exchange.problems(), *other_problems]
    enough = range(exchange.least_queue_depth, deepep.MAX_QUEUE_DEPTH + 1)
    if low_latency and users_own and enough and not (depth.isdecimal() and int(depth) in enough):
        problems.append(
            f"{QUEUE_DEPTH} is {depth!r}, and buffers of {exchange.capacity} tokens a rank need a number "
            f"from {enough[0]} to {enough[-1]}. Unset it, or set it to {exchange.queue_depth}."
        )
    if problems:
        raise Refused("\n- ".join([f"The all-to-all backend {exchange.backend} cannot start:", *problems]))

    if low_latency and not deepep.can_free_nvlink_buffer(exchange.ranks):
        note(f"DeepEP gets no NVLink buffer, which it could not free on {exchange.ranks} ranks.")
    if low_latency and not users_own:
        if exchange.queue_depth > int(depth or deepep.DEFAULT_QUEUE_DEPTH):
            _our_depth = os.environ[QUEUE_DEPTH] = str(exchange.queue_depth)
            note(f"Set {QUEUE_DEPTH}={_our_depth} for {exchange.capacity} tokens a rank.")
        elif not depth:
            os.environ.pop(QUEUE_DEPTH, None)  # DeepEP cannot read an empty value


def library_problems(backend: str) -> Iterator[str]:
    """What vLLM will call and the installed DeepEP lacks."""
    try:
        import deep_ep
    except Exception as error:  # besides ImportError, it asserts on its NCCL and CUDA at import
        yield f"DeepEP cannot be imported ({error!r}). {INSTALL}"
        return
    if backend == deepep.V2:
        from vllm.utils.import_utils import deep_ep_v2_unavailable_reason

        yield from filter(None, [deep_ep_v2_unavailable_reason()])
    elif missing := list(missing_api(getattr(deep_ep, "Buffer", None), BUFFER_API[backend])):
        other = f" Or pass --all2all-backend {deepep.V2}." if hasattr(deep_ep, "ElasticBuffer") else ""
        yield f"The installed DeepEP lacks {', '.join(missing)}, which vLLM calls. {INSTALL}{other}"


def missing_api(buffer: type | None, api: dict[str, tuple[str, ...]]) -> Iterator[str]:
    if buffer is None:
        yield "deep_ep.Buffer"
        return
    for method, keywords in api.items():
        if not hasattr(buffer, method):
            yield f"Buffer.{method}"
            continue
        parameters = inspect.signature(getattr(buffer, method)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            yield from (f"Buffer.{method}({name}=)" for name in keywords if name not in parameters)
