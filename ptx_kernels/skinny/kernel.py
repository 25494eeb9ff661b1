"""The skinny family's kernels."""

from dataclasses import dataclass

from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, oversized_cluster, unaligned_rows
from hybrid_fp4.ptx_kernels.runtime.launch import Program
from hybrid_fp4.ptx_kernels.skinny import launches, time_model
from hybrid_fp4.ptx_kernels.skinny.tile import TileConfig

_MOST_TOKENS = 32


@dataclass(frozen=True)
class SkinnyKernel(PtxKernel):
    tile: TileConfig
    split: int = 1
    """CTAs in a cluster, which split the K of one tile: 1 or 2."""

    @property
    def name(self) -> str:
        return "skinny_{}x{}_w{}".format(*self.tile) + f"_k{self.split}" * (self.split > 1)

    @property
    def cluster(self) -> int:
        return self.split

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability != 90:
            return f"the skinny kernels are built for sm_90, not {target.arch}"
        if problem.a_gathered:
            return "the skinny kernels do not gather tokens"
        if not self.tile.ctas_per_sm(problem, target, self.split):
            return "the warps' stages do not fit in smem"
        return unaligned_rows(problem) or oversized_cluster(self.cluster, target)

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile, self.split)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile, self.split)


KERNELS = tuple(
    SkinnyKernel(TileConfig(m, 16 * t, w), split)
    for m in (8, 16, 24)
    for t in range(1, 4 if m == 24 else 8)
    for w in (2, 4, 8)
    for split in (1, 2)
    if w > 2 or (split == 1 and t >= 4)
)


def _unsuited(problem: Problem, target: Target) -> str | None:
    """The estimates were not fitted beyond this, where each tile of tokens dequantizes anew."""
    return f"more than {_MOST_TOKENS} tokens" if problem.tokens_per_matrix > _MOST_TOKENS else None


FAMILY = Family("skinny", "ptx", KERNELS, frozenset({90}), frozenset({90}), _unsuited)
