"""vLLM's CPU worker. Importing it puts the stand-ins in place."""

import dataclasses
import importlib
import importlib.util

import torch
from triton.runtime.interpreter import interpreter_builder
from vllm.distributed.device_communicators import shm_broadcast
from vllm.v1.worker.cpu_worker import CPUWorker

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to a NUMA node
interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
# An idle rank sleeps rather than spin on a core that others need, and looks up often in case it missed a call.
shm_broadcast.SpinCondition.__init__.__defaults__ = (0,)
shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 20

for name in ("attention", "experts", "sampling", "quant", "recurrent"):
    if importlib.util.find_spec(f"{__package__}.{name}"):
        importlib.import_module(f"{__package__}.{name}").install()


class Worker(CPUWorker):
    pass
