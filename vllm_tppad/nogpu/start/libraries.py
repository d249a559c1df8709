"""Libraries that compile their kernels at run time. Their Python runs, and calls into compiled code are recorded."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import wrapt

from vllm_tppad import contracts
from vllm_tppad.nogpu.dry.platform import GPU
from vllm_tppad.nogpu.start import record
from vllm_tppad.nogpu.start.op_results import empty

Results = Mapping[str, Callable[..., Any]]


class Compiled:
    """A compiled module or function. A call returns nothing, unless `results` has its name."""

    def __init__(self, name: str, results: Results | None = None) -> None:
        self._name, self._results = name, results or {}

    def __getattr__(self, name: str) -> "Compiled":
        if name.startswith("__"):
            raise AttributeError(name)
        return Compiled(f"{self._name}.{name}", self._results)

    __getitem__ = __getattr__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(value, torch.Tensor | tuple) for value in (*args, *kwargs.values())):
            record.launch(self._name, {})
        result = self._results.get(self._name.rpartition(".")[2])
        return result and result(*args, **kwargs)


def install() -> None:
    sys.modules["vllm.tilelang_utils"] = mock.MagicMock(tilelang_jit=_tilelang_kernel)
    for module, stand_in in _STAND_INS.items():
        wrapt.register_post_import_hook(stand_in, module)
    for name in contracts.TABLE:
        if "::" not in name:
            wrapt.register_post_import_hook(functools.partial(_check_calls, name), name.partition(":")[0])


def _check_calls(name: str, module: ModuleType) -> None:
    owner, attribute, function = wrapt.resolve_path(module, name.partition(":")[2])
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        with record.checked_call(name, call.arguments):
            return function(*args, **kwargs)

    _replace(owner, attribute, checked)


def _replace(owner: object, name: str, replacement: object) -> None:
    """Also in the modules that have imported it by name."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)


def _tilelang_kernel(function: Callable[..., Any]) -> Compiled:
    name = f"tilelang.{function.__name__}"
    return Compiled(name, {"compile": lambda *args, **kwargs: Compiled(name)})


def _cute(cute: Any) -> None:
    from cutlass.base_dsl.compiler import CompileCallable
    from cutlass.base_dsl.dsl import BaseDSL

    def compile(compiler: Any, kernel: Any, *args: Any, **kwargs: Any) -> Compiled:
        return Compiled(f"cute.{getattr(kernel, '__name__', type(kernel).__name__)}")

    CompileCallable.__call__ = compile
    BaseDSL._func = lambda dsl, kernel, *args, **kwargs: record.launch(f"cute.{kernel.__qualname__}", {})
    cute.runtime._Tensor = lambda *args, **kwargs: mock.MagicMock()  # what `from_dlpack` makes


def _deep_gemm(wrappers: Any) -> None:
    float32 = torch.float32
    library = Compiled(
        "deep_gemm",
        {
            "get_num_sms": lambda: GPU.multiprocessors,
            "get_mk_alignment_for_contiguous_layout": lambda: 128,
            "get_theoretical_mk_alignment_for_contiguous_layout": lambda *args, **kwargs: 128,
            "transform_sf_into_required_layout": lambda sf, *args, **kwargs: sf,
            "get_mn_major_tma_aligned_tensor": lambda scales: scales,
            "get_paged_mqa_logits_metadata": lambda lengths, block, sms, **_: empty(
                sms + 1, 2, dtype=torch.int32
            ),
            "fp8_fp4_mqa_logits": lambda q, kv, *args, **_: empty(len(q[0]), len(kv[0]), dtype=float32),
            "fp8_fp4_paged_mqa_logits": lambda q, kv, weights, lengths, table, plan, longest, **_: empty(
                len(weights), longest, dtype=float32
            ),
        },
    )
    _replace(wrappers, "_import_deep_gemm", lambda: library)


def _flashinfer(flashinfer: Any) -> None:
    from flashinfer.jit import core

    results = {
        "plan": lambda *args, **kwargs: [0] * 15,
        "plan_with_staged_workspace_bytes": lambda *args: ([0] * 18, 0),
        "init": lambda *args: Compiled("flashinfer.runner", {"get_workspace_size": lambda *args: 0}),
    }
    core.check_cuda_arch = lambda: None
    flashinfer.sampling.get_seed_and_offset = lambda *args: (0, 0)

    def generate(name: str, *args: Any, **kwargs: Any) -> Any:
        """In the place of a function that writes a module's source, and may download its kernels."""
        module = Compiled(f"flashinfer.{name.removeprefix('gen_').removesuffix('_module')}", results)
        return mock.MagicMock(**{"build_and_load.return_value": module})

    for module_name, module in list(sys.modules.items()):
        for name in list(vars(module)) if module_name.startswith("flashinfer") else ():
            if name.startswith("gen_") and "_module" in name:
                setattr(module, name, functools.partial(generate, name))
            elif name == "setup_cubin_loader":
                setattr(module, name, lambda path: None)


def _sparse_mla_sm120(module: Any) -> None:
    """Its planner is compiled too. It returns each head's log-sum-exp."""
    results = {"sparse_mla_sm120": lambda q, *args, **kwargs: empty(*q.shape[:2], dtype=torch.float32)}
    module.functional_run = Compiled("flashinfer.sparse_mla_sm120", results)


def _humming(ops: Any) -> None:
    """Its checks of shapes and tiles are in Python, and run."""
    from humming.jit.runtime import KernelRuntime
    from humming.tune.base import DeviceHeuristics

    KernelRuntime.prepare = KernelRuntime.load_cubin = lambda self: None
    KernelRuntime.kernel_filename = ""
    KernelRuntime.compile_many = staticmethod(lambda specs, device: [kind(**given) for kind, given in specs])
    for kernel in KernelRuntime.__subclasses__():
        kernel.__call__ = Compiled(f"humming.{kernel.__name__}")
    DeviceHeuristics.get_configs = classmethod(_two_tiles)
    ops.launcher.init_humming_launcher = lambda: None
    ops.gemm._should_use_torch_op = lambda inputs: True  # so that it allocates the result
    for name in ("launch_kernel", "launch_process_input"):
        setattr(torch.ops.humming, name, Compiled(f"humming.{name}"))
    torch.ops.humming.register_kernel = lambda path: (0, "")
    ops.input.get_process_input_tuning_intervals = (
        lambda *args: []
    )  # a slow search, for an elementwise kernel
    ops.input.ProcessInputKernel.prepare_kernels = lambda *args: torch.zeros(4, device="cpu")


def _two_tiles(heuristics: Any, layer_config: Any, **options: Any) -> list[list[Any]]:
    """For a small batch and a large one. Humming would search for 800 sizes, for seconds a layer."""
    small, large = (
        heuristics.get_config(layer_config=layer_config, shape_m=rows, **options) for rows in (1, 8192)
    )
    return [[0, 1, small], [1, 1 << 30, large]]


_STAND_INS: dict[str, Callable[[Any], None]] = {
    "cutlass.cute": _cute,
    "vllm.utils.deep_gemm": _deep_gemm,
    "flashinfer": _flashinfer,
    "flashinfer.gdn_kernels.delta_rule_dsl.custom_compile_cache": lambda cache: setattr(
        cache, "_needs_sm12x_ptx_check", lambda options: False
    ),
    "flashinfer.mla._sparse_mla_sm120._prepared": _sparse_mla_sm120,
    "humming.ops": _humming,
}
