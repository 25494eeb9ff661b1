"""The `dequantize` family's configurations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.triton_kernels.base import EVERY_GPU
from hybrid_fp4.triton_kernels.packed_kernel import PackedKernel
from hybrid_fp4.triton_kernels.versions import uses_fp4_mma

if TYPE_CHECKING:
    from hybrid_fp4.triton_kernels.runtime import Program

_MOST_TOKENS_ON_TCGEN05 = 512


@dataclass(frozen=True)
class DequantizeKernel(PackedKernel):
    max_registers: int | None = None
    """A limit for Hopper only, which lets two programs share an SM."""

    # Tuning tables store the kernels' names, so they keep "decode" for "dequantize".
    name_prefix = "decode"

    def _obstacle(self, problem: Problem, target: Target) -> str | None:
        if uses_fp4_mma(problem, target):
            return "tl.dot_scaled serves this problem"
        if self.block_m >= 128 and target.has_tensor_memory:
            # Triton 3.6 gives each of a step's four dots its own accumulator.
            return "the tile does not fit in tensor memory"
        return None

    def _block_k(self, problem: Problem, target: Target) -> int:
        return 128

    def _token_bytes(self, block_k: int) -> int:
        return 2 * block_k

    def _describe(self, problem: Problem, target: Target) -> Program:
        from hybrid_fp4.triton_kernels.dequantize import launches

        return launches.describe(
            problem,
            self._gemm_spec(problem, target),
            self.warps,
            self._stages(problem, target),
            self.max_registers if target.capability == 90 else None,
        )


KERNELS = (
    *(DequantizeKernel(16, 64, 4, split) for split in (1, 4, 8)),
    DequantizeKernel(64, 64, 4, max_stages=3),
    *(DequantizeKernel(64, 128, 4, split, max_stages=3) for split in (1, 4, 8)),
    *(DequantizeKernel(128, 128, 8, split, max_stages=2, max_registers=128) for split in (1, 2, 4)),
    DequantizeKernel(128, 256, 8, max_stages=3),
)


def _unsuited(problem: Problem, target: Target) -> str | None:
    """Hopper's constants cannot know how much faster tcgen05 multiplies plain matrices."""
    if target.has_tensor_memory and problem.tokens_per_matrix > _MOST_TOKENS_ON_TCGEN05:
        return "with this many tokens, dequantizing the weights once should win"
    return None


FAMILY = Family("dequantize", "triton", KERNELS, EVERY_GPU, frozenset({90}), _unsuited)
