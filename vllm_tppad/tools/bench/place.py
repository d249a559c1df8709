"""Where a benchmark runs, and the GPU that its figures are predicted for."""

from dataclasses import dataclass

from vllm_tppad import nogpu
from vllm_tppad.gpus import Gpu
from vllm_tppad.layout import shares
from vllm_tppad.tools import machine
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify import venue


@dataclass(frozen=True)
class Place:
    platform: str | None  # None for this machine's real GPUs
    description: str
    device: str
    gpu: Gpu | None  # None if this machine's is one that the model of time does not know

    @classmethod
    def choose(cls, ranks: int, cpu: bool, simulate: str | None, gpu_name: str | None) -> "Place":
        where, found = venue.choose(cpu, simulate, share_gpu=False, ranks=ranks), machine.local_gpus()
        if where.platform is None:
            device = found[0][0]
        else:
            device = "CPU ranks" if where.platform == nogpu.CPU else where.description
        description = f"{device} (GPUs here: {len(found)})"
        return cls(where.platform, description, device, known_gpu(gpu_name or simulate))

    @property
    def on_gpus(self) -> bool:
        return self.platform is None

    @property
    def gpu_name(self) -> str | None:
        return f"{self.gpu.name} GPUs on {self.gpu.interconnect}" if self.gpu else None


def known_gpu(name: str | None) -> Gpu | None:
    """None for a GPU of this machine's that is not in the table. A name that the user gave must be."""
    try:
        return machine.choose_gpu(name, None)
    except Failure:
        return None


def shares_by_memory(ranks: int) -> shares.Shares:
    """Of this machine's first GPUs, in nvidia-smi's order. Empty if they are equal, or too few."""
    memory = [size for _, size in machine.local_gpus()[:ranks] if size]
    return shares.by_memory(memory, ranks) if len(memory) == ranks else ()
