"""The GPUs that the dry platform and the commands know by name. Figures are nominal, not measured."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Gpu:
    name: str
    device_name: str  # as the driver reports it; vLLM picks some defaults by it
    memory_mib: int
    capability: tuple[int, int]
    multiprocessors: int
    memory_gbps: int  # GB/s between the GPU and its memory
    interconnect: str  # "NVLink", "PCIe", or "network" where each GPU is a machine of its own
    interconnect_gbps: float  # GB/s to a peer, one way
    unified_memory: bool = False  # the host's tensors take the same memory
    per_node: int = 8

    @property
    def memory(self) -> int:
        """In bytes."""
        return self.memory_mib << 20

    @property
    def working_memory(self) -> int:
        """An estimate of the bytes that activations, CUDA graphs and NCCL take."""
        return self.memory * 6 // 100

    def on_pcie(self) -> "Gpu":
        """The same GPU in a machine without NVLink."""
        return (
            replace(self, interconnect="PCIe", interconnect_gbps=32)
            if self.interconnect == "NVLink"
            else self
        )


GPUS = (
    Gpu("H20", "NVIDIA H20", 97871, (9, 0), 78, 4000, "NVLink", 450),
    Gpu("H100", "NVIDIA H100 80GB HBM3", 81559, (9, 0), 132, 3350, "NVLink", 450),
    Gpu("H200", "NVIDIA H200", 143771, (9, 0), 132, 4800, "NVLink", 450),
    Gpu("B200", "NVIDIA B200", 183359, (10, 0), 148, 8000, "NVLink", 900),
    Gpu("A100", "NVIDIA A100-SXM4-80GB", 81920, (8, 0), 108, 2039, "NVLink", 300),
    Gpu("L40S", "NVIDIA L40S", 46068, (8, 9), 142, 864, "PCIe", 32),
    Gpu("RTX 3090", "NVIDIA GeForce RTX 3090", 24576, (8, 6), 82, 936, "PCIe", 32),
    Gpu("RTX 4090", "NVIDIA GeForce RTX 4090", 24564, (8, 9), 128, 1008, "PCIe", 32),
    Gpu("RTX 5090", "NVIDIA GeForce RTX 5090", 32607, (12, 0), 170, 1792, "PCIe", 64),
    Gpu("RTX PRO 6000", "NVIDIA RTX PRO 6000 Blackwell", 97887, (12, 0), 188, 1792, "PCIe", 64),
    Gpu("GB10", "NVIDIA GB10", 122570, (12, 1), 48, 273, "network", 25, unified_memory=True, per_node=1),
)


def find(name: str) -> Gpu:
    """The GPU of this name or driver name, in any letter case and spacing."""
    for gpu in GPUS:
        if _key(name) in (_key(gpu.name), _key(gpu.device_name)):
            return gpu
    raise ValueError(f"Unknown GPU {name!r}. Known: {', '.join(gpu.name for gpu in GPUS)}.")


def nearest(device_name: str, memory: int | None) -> Gpu | None:
    """The known GPU that a driver's device is a variant of, such as an A100-PCIE-40GB, with its memory."""
    words = re.split(r"[\s-]+", device_name.upper())
    gpu = next((gpu for gpu in GPUS if set(gpu.name.split()) <= set(words)), None)
    if gpu and {"PCIE", "NVL"} & set(words):
        gpu = gpu.on_pcie()
    return gpu and replace(gpu, memory_mib=(memory or gpu.memory) >> 20)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|rtx|blackwell.*|[\W_]", "", name.lower())
