"""The base class of the Triton kernels. It builds and loads the launches that a subclass describes.

Choosing a kernel must not pay for importing Triton, so that import waits until `program` is called.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Binary, Runner
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import OLDEST_CAPABILITY, Target
from hybrid_fp4.triton_kernels.constexprs import Spec

if TYPE_CHECKING:
    from hybrid_fp4.triton_kernels.runtime import Program

# The range is open-ended, since Triton also serves GPUs that are newer than this library.
EVERY_GPU = frozenset(range(OLDEST_CAPABILITY, 1000))


def triton_version() -> str:
    try:
        import triton
    except ImportError as error:
        raise UnsupportedError(
            f"the triton back end needs Triton: pip install 'triton>=3.6' ({error})"
        ) from error
    return triton.__version__


class TritonKernel(ABC):
    backend = "triton"
    cluster = 1

    block_m: int

    @abstractmethod
    def _describe(self, problem: Problem, target: Target) -> Program: ...

    def program(self, problem: Problem, target: Target) -> Program:
        # If Triton is missing, this says how to install it, which a failed import would not.
        triton_version()
        return self._describe(problem, target)

    def build(self, problem: Problem, target: Target) -> list[Binary]:
        launches = self.program(problem, target).launches
        return list(dict.fromkeys(launch.build(target.real.capability) for launch in launches))

    def load(self, problem: Problem, target: Target, device: torch.device) -> Runner:
        program = self.program(problem, target)
        from hybrid_fp4.triton_kernels.runtime import LoadedProgram

        return LoadedProgram(program, target.real.capability, device)

    def _spec(self, problem: Problem, weight_rows: int, block_k: int) -> Spec:
        _, all_n, all_k = zip(*problem.shapes, strict=True)
        k_multiple = math.gcd(block_k, *all_k)
        experts = problem.form == "experts"
        return Spec(
            problem.form,
            problem.a_format,
            problem.a_row_scales,
            problem.epilogue,
            self.block_m,
            weight_rows // (1 + problem.dual),
            weight_rows,
            block_k,
            expert_slots=max(1 << problem.count.bit_length(), 32) if experts else 0,
            k_multiple=k_multiple if k_multiple == block_k else min(k_multiple, 32),
            n_multiple=8 if math.gcd(8, *all_n) == 8 else 1,
        )
