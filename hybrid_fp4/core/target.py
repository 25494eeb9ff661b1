"""The GPU that a plan is made for, present or not."""

import functools
from typing import Any, NamedTuple

import torch

from hybrid_fp4.core.arithmetic import ceil_div

MAX_CLUSTER = 8
H200_DRAM_SPEEDUP = 1.4
WARP_SCHEDULERS = 4  # In each SM, each with one tensor core.
RESERVED_SMEM_BYTES = 1024
"""The shared memory that the driver takes for each CTA."""


class Target(NamedTuple):
    capability: int
    """90 for sm_90; 0 for a device that is no NVIDIA GPU."""
    sms: int
    smem_bytes: int
    """The most shared memory that one block may ask for."""
    name: str = ""
    dram_speedup: float = 1.0
    """Its bandwidth over that of an H100."""
    max_cluster: int = MAX_CLUSTER
    """The most CTAs in a cluster. It is lower on a MIG slice or in a green context of few SMs."""
    stand_in: "Target | None" = None
    """The real GPU, where it runs this architecture's kernels in its place."""

    @property
    def real(self) -> "Target":
        """The GPU that the kernels are compiled for and run on."""
        return self.stand_in or self

    def carveout_for(self, smem_bytes: int) -> int:
        """The percentage of an SM's most shared memory that holds these bytes."""
        return ceil_div(100 * smem_bytes, self.real.smem_bytes + RESERVED_SMEM_BYTES)

    @property
    def most_carveout(self) -> int:
        return self.carveout_for(self.smem_bytes + RESERVED_SMEM_BYTES)

    def with_card(self, name: str) -> "Target":
        """Only the H200's bandwidth was measured. An H200 NVL or a GH200 is taken to be alike."""
        speedup = H200_DRAM_SPEEDUP if "H200" in name.upper() else 1.0
        return self._replace(name=name, dram_speedup=speedup)

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}" if self.capability else "cpu"

    @property
    def has_fp4_cores(self) -> bool:
        return self.capability in (100, 103, 120, 121)

    @property
    def has_fp8_cores(self) -> bool:
        return self.capability >= 89

    @property
    def has_tensor_memory(self) -> bool:
        """Whether its MMA is tcgen05, which keeps accumulators in 512 columns of tensor memory."""
        return 100 <= self.capability < 120

    @property
    def has_tma(self) -> bool:
        return self.capability >= 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


CPU = Target(0, 0, 0)
OLDEST_CAPABILITY = 80

ARCHITECTURES = {
    target.arch: target
    for target in (
        Target(80, 108, 166_912),
        Target(86, 84, 101_376),
        Target(89, 128, 101_376),
        Target(90, 132, 232_448),
        Target(100, 148, 232_448),
        Target(103, 148, 232_448),
        Target(110, 20, 232_448),
        Target(120, 170, 101_376),
        Target(121, 48, 101_376),
    )
}
"""A typical card of each architecture, for planning and compiling with no GPU."""


def target_for_arch(arch: str) -> Target:
    if arch == "cpu":
        return CPU
    target = ARCHITECTURES.get(arch.removesuffix("a")) if isinstance(arch, str) else None
    if target is None:
        raise ValueError(f"arch must be one of {', '.join(ARCHITECTURES)} or cpu, got {arch!r}")
    return target


@functools.cache
def target_of(device: torch.device) -> Target:
    """The target of a tensor's device, whose index is explicit."""
    if device.type != "cuda" or torch.version.hip:
        return CPU
    card: Any = torch.cuda.get_device_properties(device)
    return Target(
        card.major * 10 + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    ).with_card(card.name)


def missing_gpu(target: Target) -> str:
    """Why no kernel runs on a target that is too old or no GPU, and what to do."""
    if target.capability:
        return f"{target.name} is {target.arch}: use a GPU of sm_{OLDEST_CAPABILITY} or later"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA: install a CUDA build of torch"
    if torch.cuda.is_available():
        return "the tensors are not on an NVIDIA GPU: move them there with .to('cuda')"
    return (
        "torch finds no NVIDIA driver or GPU: install a driver for CUDA "
        f"{torch.version.cuda}, see that nvidia-smi lists the GPU, and check CUDA_VISIBLE_DEVICES"
    )


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
