"""Where a benchmark runs, and the GPU that its figures are predicted for."""

from dataclasses import dataclass

from vllm_tppad import nogpu
from vllm_tppad.gpus import Gpu
from vllm_tppad.tools import machine
from vllm_tppad.tools.errors import Failure
from vllm_tppad.tools.verify.run import choose_venue


@dataclass(frozen=True)
class Place:
    platform: str | None  # None for this machine's real GPUs
    description: str
    device: str
    gpu: Gpu | None  # None if this machine's is one that the model of time does not know

    @classmethod
    def choose(cls, ranks: int, cpu: bool, simulate: str | None, gpu_name: str | None) -> "Place":
        venue = choose_venue(cpu, simulate, ranks)
        if venue.platform is None:
            device, _ = machine.local_gpus()[0]
        else:
            device = "CPU ranks" if venue.platform == nogpu.CPU else venue.description
        try:
            gpu = machine.choose_gpu(gpu_name or simulate, None)
        except Failure:  # only for this machine's GPU; a name that the user gave is refused
            gpu = None
        return cls(venue.platform, venue.description, device, gpu)

    @property
    def on_gpus(self) -> bool:
        return self.platform is None

    @property
    def gpu_name(self) -> str | None:
        return f"{self.gpu.name} GPUs on {self.gpu.interconnect}" if self.gpu else None
