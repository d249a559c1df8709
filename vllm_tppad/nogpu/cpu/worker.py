"""vLLM's CPU worker. Importing it puts the stand-ins in place."""

import importlib
import importlib.util

import torch
from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
from vllm.v1.worker.cpu_worker import CPUWorker

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to a NUMA node
SpinCondition.__init__.__defaults__ = (0,)  # seconds that an idle rank spins on a core that others need

for name in ("attention", "experts", "sampling", "quant", "recurrent"):
    if importlib.util.find_spec(f"{__package__}.{name}"):
        importlib.import_module(f"{__package__}.{name}").install()


class Worker(CPUWorker):
    pass
