"""What the installed release of Triton can do on a target."""

import functools
import importlib.metadata

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target


@functools.cache
def installed_release() -> tuple[int, ...] | None:
    """The major and minor version, from metadata, since planning must not pay for the import."""
    for package in importlib.metadata.distributions(name="triton"):
        return tuple(map(int, package.version.split(".")[:2]))
    return None


def uses_fp4_mma(problem: Problem, target: Target) -> bool:
    """Whether `tl.dot_scaled` gives both operands to the tensor cores as they are."""
    return target.has_fp4_cores and problem.a_format == "fp4" and _knows_tensor_cores(target)


def has_fp8_mma(target: Target) -> bool:
    """Whether `tl.dot` uses FP8 tensor cores. If not, e4m3 has FP8's error at fp16's speed."""
    return target.has_fp8_cores and _knows_tensor_cores(target)


def can_use_tma(target: Target) -> bool:
    """Whether kernels may load through tensor descriptors.

    Triton 3.6 names `.shared::cluster` as the destination of every TMA load. On sm_12x, ptxas turns
    that into a call into the driver, which is reported to reserve gigabytes of stack.
    """
    return target.has_tma and not (target.capability // 10 == 12 and _is_before(3, 7))


def _knows_tensor_cores(target: Target) -> bool:
    """Before 3.8, Triton takes sm_121 for a GPU with neither FP8 nor FP4 tensor cores."""
    return not (target.capability == 121 and _is_before(3, 8))


def _is_before(*release: int) -> bool:
    installed = installed_release()
    return installed is not None and installed < release
