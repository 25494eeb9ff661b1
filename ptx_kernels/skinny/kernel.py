"""The skinny family's kernels."""

from dataclasses import dataclass

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS, COMB_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, oversized_cluster, unaligned_rows
from hybrid_fp4.ptx_kernels.runtime.launch import Program
from hybrid_fp4.ptx_kernels.skinny import launches, time_model
from hybrid_fp4.ptx_kernels.skinny.tile import TileConfig

_FEWEST_TOKENS, _MOST_TOKENS = 4, 32
_MOST_SPLIT = 1 << 24  # Tokens.
_EVEN_SHARE = 5 / 6
_SHORTEST_EXPERTS_K = 2048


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
        if problem.form == "experts" and self.tile.weight_rows in (80, 112):
            return "the tile pays only where the host knows how many tiles there are"
        if self.split > 1 and problem.batches * sum(m for m, _, _ in problem.shapes) > _MOST_SPLIT:
            return "a split of K would need more CTAs than a grid holds"
        return unaligned_rows(problem) or oversized_cluster(self.cluster, target)

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile, self.split)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile, self.split)


KERNELS = (
    *(
        SkinnyKernel(TileConfig(block_m, weight_rows, warps), split)
        for block_m in (8, 16)
        for weight_rows in range(16, 113, 16)
        for warps, split in ((4, 1), (8, 1), (8, 2))
    ),
    *(SkinnyKernel(TileConfig(block_m, 16, 4), 2) for block_m in (8, 16, 24)),
    *(SkinnyKernel(TileConfig(24, weight_rows, 8)) for weight_rows in (16, 48)),
)


def _unsuited(problem: Problem, target: Target) -> str | None:
    if problem.tokens_per_matrix > _MOST_TOKENS:
        return f"more than {_MOST_TOKENS} tokens"
    if problem.form == "experts" and problem.shapes[0][2] < _SHORTEST_EXPERTS_K:
        return "K is so short that each CTA's start would take much of its time"
    is_plain = problem.form == "dense" and not problem.dual
    if is_plain and problem.tokens_per_matrix <= _FEWEST_TOKENS and target.dram_speedup == 1:
        # The estimates were fitted on an H200. With an H100's bandwidth a direct kernel is faster.
        tiles = problem.count * round_up(problem.shapes[0][1], ATOM_ROWS) // COMB_ROWS
        if tiles <= 2 * target.sms and tiles > _EVEN_SHARE * round_up(tiles, target.sms):
            return "a direct kernel's tiles fill the SMs as evenly, and need no smem"
    return None


FAMILY = Family("skinny", "ptx", KERNELS, frozenset({90}), frozenset({90}), _unsuited)
