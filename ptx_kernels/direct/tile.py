"""One configuration of the direct kernel."""

from typing import NamedTuple

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import COMB_ROWS
from hybrid_fp4.core.target import Target

BLOCK_K = 128


class TileConfig(NamedTuple):
    block_m: int
    weight_rows: int
    """In a dual GEMM, gate and up rows together."""
    warps: int

    @property
    def combs(self) -> int:
        return self.weight_rows // COMB_ROWS

    def ctas_per_sm(self, target: Target) -> int:
        if target.capability == 110 and self == (16, 32, 4):
            return 3  # There ptxas needs more than 128 registers for one of its variants.
        registers = 256 if self[:2] == (16, 64) else 128
        return 2048 // registers // self.warps

    def block_n(self, problem: Problem) -> int:
        return self.weight_rows // (1 + problem.dual)

    def loads_ahead(self, target: Target) -> bool:
        """Whether the weights are double-buffered, which takes twice their registers.

        The 8x64 tile gains more from twice as many CTAs, and 16x32 would spill before sm_90.
        """
        return self[:2] != (8, 64) and (self[:2] != (16, 32) or target.capability >= 90)
