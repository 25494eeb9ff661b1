"""Every family of kernels."""

import functools
from collections.abc import Mapping

from hybrid_fp4.core.kernel import Family, Kernel, Named
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.reference.gemm import ReferenceKernel
from hybrid_fp4.core.target import Target, missing_gpu
from hybrid_fp4.dispatch.heuristic import rank
from hybrid_fp4.ptx_kernels.direct import kernel as direct
from hybrid_fp4.ptx_kernels.moe_gemv import kernel as moe_gemv
from hybrid_fp4.ptx_kernels.ring import kernel as ring
from hybrid_fp4.ptx_kernels.skinny import kernel as skinny
from hybrid_fp4.ptx_kernels.tcgen05 import kernel as tcgen05
from hybrid_fp4.ptx_kernels.wgmma import kernel as wgmma
from hybrid_fp4.triton_kernels.dequantize import kernel as dequantize
from hybrid_fp4.triton_kernels.scaled import kernel as scaled
from hybrid_fp4.triton_kernels.sliced import kernel as sliced

FAMILIES: tuple[Family, ...] = (
    wgmma.FAMILY,
    direct.FAMILY,
    skinny.FAMILY,
    ring.FAMILY,
    tcgen05.FAMILY,
    dequantize.FAMILY,
    scaled.FAMILY,
    sliced.FAMILY,
)
REFERENCE = ReferenceKernel()
MOE_GEMV = moe_gemv.KERNEL
"""It runs a whole MoE layer, so it is in no family of GEMMs."""

BACKENDS = ("ptx", "triton", "reference")
GPU_BACKENDS = BACKENDS[:2]


def families_for(backend: str, target: Target) -> list[Family]:
    return [
        family
        for family in FAMILIES
        if family.backend == backend and target.capability in family.capabilities
    ]


def suited_families(backend: str, problem: Problem, target: Target) -> list[Family]:
    families = families_for(backend, target)
    return [family for family in families if family.unsuited(problem, target) is None]


def kernels_for(backend: str, target: Target) -> tuple[Kernel, ...]:
    if backend == "reference":
        return (REFERENCE,)
    return tuple(kernel for family in families_for(backend, target) for kernel in family.kernels)


def gpu_kernels(target: Target) -> list[Kernel]:
    return [kernel for backend in GPU_BACKENDS for kernel in kernels_for(backend, target)]


def family_of(kernel: Named) -> Family:
    return _families_by_kernel()[kernel]


def run_on(kernel: Named) -> frozenset[int]:
    """Where the kernel has passed the GPU tests on hardware."""
    return MOE_GEMV.run_on if kernel == MOE_GEMV else family_of(kernel).run_on


@functools.cache
def _families_by_kernel() -> dict[Named, Family]:
    return {kernel: family for family in FAMILIES for kernel in family.kernels}


@functools.cache
def kernels_by_name(target: Target) -> Mapping[str, Kernel]:
    return {kernel.name: kernel for kernel in gpu_kernels(target)}


@functools.cache
def all_kernel_names() -> frozenset[str]:
    """On any architecture."""
    return frozenset(kernel.name for kernel in _families_by_kernel())


def candidates(backend: str, problem: Problem, target: Target) -> list[Kernel]:
    """The kernels that can run the problem, the most promising first."""
    return [estimated.kernel for estimated in rank(kernels_for(backend, target), problem, target)]


def refusal(backend: str, problem: Problem, target: Target) -> str:
    """Why a back end has no candidate."""
    if not target.capability:
        return f"it needs an NVIDIA GPU, and {missing_gpu(target)}"
    reasons = {kernel.declines(problem, target): None for kernel in kernels_for(backend, target)}
    return "; ".join(filter(None, reasons)) or f"it has no kernel for {target.arch}"
