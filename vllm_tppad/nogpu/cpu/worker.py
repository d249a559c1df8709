"""vLLM's CPU worker. Importing it puts the stand-ins in place."""

import importlib
import importlib.util

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to a NUMA node

for name in ("attention", "experts", "quant", "recurrent"):
    if importlib.util.find_spec(f"{__package__}.{name}"):
        importlib.import_module(f"{__package__}.{name}").install()


class Worker(CPUWorker):
    pass
