"""vLLM's CPU worker. Importing it puts the stand-ins in place."""

import dataclasses

import torch
from triton.runtime.interpreter import interpreter_builder
from vllm.config import CompilationMode
from vllm.distributed.device_communicators import shm_broadcast
from vllm.v1.worker.cpu_worker import CPUWorker

from vllm_tppad.nogpu.cpu import attention, collectives, experts, quant, recurrent, sampling

for kernels in (attention, collectives, experts, quant, recurrent, sampling):
    kernels.install()

torch.ops._C.init_cpu_memory_env = lambda nodes: None  # binds memory to a NUMA node
interpreter_builder.options = dataclasses.replace(interpreter_builder.options, sanitize_overflow=False)
# An idle rank sleeps, leaving its core to the others, and looks up often in case it missed a call.
shm_broadcast.SpinCondition.__init__.__defaults__ = (0,)
shm_broadcast.SHM_READER_RECHECK_INTERVAL_MS = 20


class Worker(CPUWorker):
    def init_device(self) -> None:
        if self.compilation_config.mode == CompilationMode.NONE:
            torch.compiler.set_stance("force_eager")  # vLLM compiles some small functions regardless
        super().init_device()
