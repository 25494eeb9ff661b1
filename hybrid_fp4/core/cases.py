"""Small, awkward problems that together reach every path of a kernel."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from hybrid_fp4.core import accuracy
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.samples import random_groups
from hybrid_fp4.core.target import Target


class Case(NamedTuple):
    problem: Problem
    ends: tuple[int, ...] | None = None

    def groups(self, device: torch.device) -> list[Operands]:
        with_bias = self.problem.op == "gemm"
        return random_groups(self.problem, device, ends=self.ends, with_bias=with_bias)


_CASES = (
    # A ring that wraps, a K tail with half an atom, and ragged rows and columns.
    Case(Problem("dense", ((301, 392, 4128),), 2, None, "fp4", "fp16")),
    # K shorter than the ring, and rows that allow no wide stores.
    Case(Problem("dense", ((130, 203, 352),), 1, "silu", "bf16", "bf16")),
    Case(Problem("dense", ((130, 200, 352),), 1, "gelu", "fp4", "bf16")),
    Case(Problem("list", ((1, 80, 64), (129, 353, 480), (77, 1, 1056)), 1, None, "fp4", "fp32")),
    # Empty experts, an end that decreases, and rows that belong to no expert.
    Case(Problem("experts", ((330, 136, 608),), 6, "relu", "fp4", "fp16"), (0, 1, 1, 130, 90, 301)),
    Case(Problem("experts", ((90, 264, 256),), 3, None, "fp16", "fp16"), (35, 35, 400)),
)


def cases_for(kernel: Kernel, target: Target) -> Iterator[Case]:
    return (case for case in _CASES if kernel.declines(case.problem, target) is None)


def find_fault(kernel: Kernel, target: Target, device: torch.device) -> str | None:
    """Runs every case, once more with few SMs so that persistent blocks get several tiles."""
    for sized in (target, target._replace(sms=4)):
        for case in cases_for(kernel, sized):
            if mismatch := run_case(kernel, case, sized, device):
                return f"{case.problem}: {mismatch}"
    return None


def run_case(kernel: Kernel, case: Case, target: Target, device: torch.device) -> str | None:
    """What is wrong with the kernel's result, or None."""
    groups = case.groups(device)
    expected = [accuracy.expect(case.problem.activation, group) for group in groups]
    kernel.load(case.problem, target, device)(groups)
    return accuracy.first_mismatch([group.out for group in groups], expected)
