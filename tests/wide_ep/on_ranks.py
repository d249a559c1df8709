"""What the tests run in a launcher's processes."""

import logging
import os
import zlib
from contextlib import contextmanager, suppress

import torch

from tests.wide_ep import stand_ins
from vllm_tppad import envs

LOW_LATENCY = {"VLLM_ALL2ALL_BACKEND": "deepep_low_latency", "VLLM_USE_DEEP_GEMM": "1"}


def configure(model, **options):
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(model=str(model), skip_tokenizer_init=True, **options).create_engine_config()


@contextmanager
def messages():
    """What vLLM and the plugin log, at INFO and above."""
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    for name in ("vllm.tppad", "vllm.platforms.interface"):
        logging.getLogger(name).setLevel(logging.INFO)
        logging.getLogger(name).addHandler(handler)
    yield logged


def cpu_config(model, **options):
    """Data and expert parallelism over the launcher's world."""
    ranks = int(os.environ["WORLD_SIZE"])
    return configure(
        model,
        dtype="bfloat16",
        enforce_eager=True,
        max_model_len=64,
        data_parallel_size=ranks,
        enable_expert_parallel=ranks > 1,
        distributed_executor_backend="external_launcher",
        **options,
    )


@contextmanager
def joined(config):
    from vllm.config import set_current_vllm_config
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    with set_current_vllm_config(config), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_worker_distributed_environment(config, int(os.environ["RANK"]), backend="gloo")
        yield


def moe_layer(model, inputs, tokens=5, options=None, prepare=lambda: None):
    """Load the model and pass this rank's inputs through its first MoE block."""
    from vllm.distributed import get_ep_group
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model
    from vllm.platforms import current_platform

    stand_ins.install_on_cpu_ranks()
    type(current_platform).supports_eplb = classmethod(lambda cls: True)
    prepare()
    config = cpu_config(model, **(options or {}))
    config.scheduler_config.max_num_batched_tokens = tokens  # the CPU platform ignores the option under MLA
    with joined(config):
        built = get_model(vllm_config=config)
        block = built.model.layers[0].mlp
        if config.parallel_config.enable_eplb:
            route_to_last_replicas(built, block.experts.router.eplb_state)
        x = torch.from_numpy(inputs[int(os.environ["RANK"])]).bfloat16()
        counts = torch.tensor([max(len(rows), 1) for rows in inputs], dtype=torch.int32)
        with set_forward_context(None, config, len(x), counts):
            output = block(x)
    kernel = block.experts.routed_experts.quant_method.moe_kernel
    if envs.enabled():  # as at shutdown, which stock vLLM gets through only on some rank counts
        get_ep_group().device_communicator.all2all_manager.destroy()
    return {
        "output": output.float().numpy(),
        "received": stand_ins.Buffer.received.tolist(),
        "classes": (type(kernel.prepare_finalize).__name__, type(kernel.fused_experts).__name__),
        "capacity": kernel.prepare_finalize.max_num_tokens_per_rank(),
    }


def kernel_inputs(*job):
    """What vLLM passes to the kernels in `moe_layer`, up to the first input that one of them rejects."""
    with suppress(AssertionError):
        moe_layer(*job)
    return stand_ins.given


def route_to_last_replicas(model, state):
    """Stand in for the Triton kernel with which EPLB picks one of an expert's replicas."""
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.model_executor.layers.fused_moe.router import base_router

    placed = EplbState.build_initial_global_physical_to_logical_map(
        model.num_routed_experts, model.num_redundant_experts
    )
    last = torch.tensor(list({expert: slot for slot, expert in enumerate(placed)}.values()))
    base_router.eplb_map_to_physical_and_record = lambda topk_ids, **unused: last[topk_ids]
    for field in state.__slots__:
        setattr(state, field, [None])


def flatten(where, reshape):
    """Let the masked GEMM's output or the combine's input arrive in another shape."""
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl as Kernel

    allocate, finalize = Kernel._allocate_buffers, Kernel._finalize

    def allocate_flat(*args):
        workspace13, workspace2, output, specialised = allocate(*args)
        return workspace13, workspace2, reshape(output), specialised

    if where == "gemm":
        Kernel._allocate_buffers = allocate_flat
    else:
        Kernel._finalize = lambda self, out, x, *args, **kw: finalize(self, out, reshape(x), *args, **kw)


def loaded_slots(cases):
    """For each checkpoint, each expert parameter's checksum by slot, after vLLM's loader filled it."""
    from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.layers.quantization import modelopt
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    stand_ins.install_in_vllm()
    AgRsAll2AllManager.get_handle = lambda self, sizes: None  # no token is sent
    modelopt.is_global_sf_supported_for_nvfp4_backend = lambda backend: True  # as with FlashInfer's kernels

    def weights(layer):
        return {name: parameter for name, parameter in layer.named_parameters() if name.startswith("w")}

    results = []
    for model, options in cases:
        config = cpu_config(model, **options)
        loader = get_model_loader(config.load_config)
        with joined(config), set_default_torch_dtype(torch.bfloat16):
            built = loader.create_model(config, config.model_config)
            layer = next(module for module in built.modules() if isinstance(module, RoutedExperts))
            for parameter in weights(layer).values():
                parameter.view(torch.uint8).fill_(255)  # so that unwritten memory shows
            loader.load_weights(built, config.model_config)
        results.append(
            {
                name: [zlib.crc32(slot.flatten().view(torch.uint8).numpy()) for slot in parameter.data]
                for name, parameter in weights(layer).items()
            }
        )
    return results
