"""Every family of kernels."""

import functools
from collections.abc import Mapping

from hybrid_fp4.core.kernel import Family, Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.reference import ReferenceKernel
from hybrid_fp4.core.target import Target, missing_gpu
from hybrid_fp4.dispatch.ranking import rank
from hybrid_fp4.ptx_kernels.direct import kernel as direct
from hybrid_fp4.ptx_kernels.tcgen05 import kernel as tcgen05
from hybrid_fp4.ptx_kernels.wgmma import kernel as wgmma
from hybrid_fp4.triton_kernels import kernels as triton_kernels
from hybrid_fp4.triton_kernels.sliced import kernel as sliced

FAMILIES: tuple[Family, ...] = (
    wgmma.FAMILY,
    direct.FAMILY,
    tcgen05.FAMILY,
    *triton_kernels.FAMILIES,
    sliced.FAMILY,
)
REFERENCE = ReferenceKernel()

BACKENDS = ("ptx", "triton", "reference")
GPU_BACKENDS = BACKENDS[:2]


def families_for(backend: str, target: Target) -> list[Family]:
    return [f for f in FAMILIES if f.backend == backend and target.capability in f.capabilities]


def kernels_for(backend: str, target: Target) -> tuple[Kernel, ...]:
    if backend == "reference":
        return (REFERENCE,)
    return tuple(kernel for family in families_for(backend, target) for kernel in family.kernels)


def gpu_kernels(target: Target) -> list[Kernel]:
    return [kernel for backend in GPU_BACKENDS for kernel in kernels_for(backend, target)]


def family_of(kernel: Kernel) -> Family:
    return _families_by_kernel()[kernel]


@functools.cache
def _families_by_kernel() -> dict[Kernel, Family]:
    return {kernel: family for family in FAMILIES for kernel in family.kernels}


@functools.cache
def kernels_by_name(target: Target) -> Mapping[str, Kernel]:
    """Also by the names that earlier releases gave them, or gave the kernels that they replace."""
    kernels = {kernel.name: kernel for kernel in gpu_kernels(target)}
    renamed = [pair for family in FAMILIES for pair in family.renamed.items()]
    return {old: kernels[new] for old, new in renamed if new in kernels} | kernels


def candidates(backend: str, problem: Problem, target: Target) -> list[Kernel]:
    """The kernels that can run the problem, the most promising first."""
    return [one.kernel for one in rank(kernels_for(backend, target), problem, target)]


def refusal(backend: str, problem: Problem, target: Target) -> str:
    """Why a back end has no candidate."""
    if not target.capability:
        return f"it needs an NVIDIA GPU, and {missing_gpu(target)}"
    reasons = {kernel.declines(problem, target): None for kernel in kernels_for(backend, target)}
    return "; ".join(filter(None, reasons)) or f"it has no kernel for {target.arch}"
