"""What the dispatcher asks of a kernel, and of a family of kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target

Runner = Callable[[Sequence[Operands]], None]
"""Fills each group's `out`, on the current stream of the current device. One that needs only the
call's words (see `core.launch_args`) also has a method `start(words)`."""


class Binary(NamedTuple):
    """One compiled entry point."""

    name: str
    """Tells apart all that differ in code; fit for a file name."""
    ptx: str
    cubin: bytes
    smem_bytes: int


class Named(Protocol):
    """What the self-check gives a verdict on: a GEMM's kernel, or that of a whole MoE layer."""

    @property
    def backend(self) -> str: ...

    @property
    def name(self) -> str:
        """Unique among all kernels. Tuning tables store it."""


class Kernel(Named, Protocol):
    """One configuration of one GEMM kernel: a hashable value that holds no state."""

    @property
    def rounds_to_fp8(self) -> bool:
        """Such a kernel must decline every problem that lacks `allow_fp8`."""

    @property
    def cluster(self) -> int:
        """The CTAs in a thread-block cluster; 1 without clusters."""

    def declines(self, problem: Problem, target: Target) -> str | None:
        """Why this kernel cannot run the problem, or None if it can."""

    def estimate(self, problem: Problem, target: Target) -> float:
        """A rough time in microseconds.

        The estimates of one architecture's PTX families are fitted together, so they may be
        compared with each other, but never with Triton's.
        """

    def build(self, problem: Problem, target: Target) -> list[Binary]:
        """Compile all that a call launches. Needs no GPU."""

    def load(self, problem: Problem, target: Target, device: torch.device) -> Runner:
        """Compile and load onto `device`, which is current."""


def _suits_everything(problem: Problem, target: Target) -> None:
    return None


@dataclass(frozen=True, eq=False)
class Family:
    """The configurations of one main loop."""

    name: str
    backend: str
    kernels: Sequence[Kernel]
    capabilities: frozenset[int]
    """Where it is offered."""
    run_on: frozenset[int]
    """Where it has passed the GPU tests on hardware."""
    unsuited: Callable[[Problem, Target], str | None] = _suits_everything
    """Why `auto` should leave a problem to Triton or another family, even if it could run it."""
    copy_time: Callable[[Problem, Target], float] | None = None
    """If its kernels take `Problem.a_gathered`: the microseconds of the copy that this saves."""
