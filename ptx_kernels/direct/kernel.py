"""The direct family's kernels, and the problems that they suit."""

from dataclasses import dataclass

from hybrid_fp4.core.kernel import Family
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import COMB_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import PtxKernel, unaligned_rows
from hybrid_fp4.ptx_kernels.direct import launches, time_model
from hybrid_fp4.ptx_kernels.direct.tile import TileConfig
from hybrid_fp4.ptx_kernels.runtime.launch import Program

_CAPABILITIES = frozenset({80, 86, 89, 90, 100, 103, 120, 121})
_TALLEST_TILE = 16


@dataclass(frozen=True)
class DirectKernel(PtxKernel):
    tile: TileConfig

    @property
    def name(self) -> str:
        return "direct_{}x{}_w{}".format(*self.tile)

    def declines(self, problem: Problem, target: Target) -> str | None:
        if target.capability not in _CAPABILITIES:
            return f"the direct kernels are not built for {target.arch}"
        if reason := unaligned_rows(problem):
            return reason
        if problem.a_gathered:
            return "the direct kernels do not gather tokens"
        if self.tile.block_n(problem) < COMB_ROWS:
            return "the tile is too narrow for a gate and an up matrix"
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        return time_model.estimate(problem, target, self.tile)

    def program(self, problem: Problem, target: Target) -> Program:
        return launches.describe(problem, target, self.tile)


TILES = (
    *(TileConfig(8, 32, warps) for warps in (2, 4, 8, 16)),
    *(TileConfig(8, 64, warps) for warps in (2, 4, 8)),
    *(TileConfig(16, 32, warps) for warps in (4, 8, 16)),
    *(TileConfig(16, 64, warps) for warps in (4, 8)),
)
KERNELS = tuple(map(DirectKernel, TILES))


def _unsuited(problem: Problem, target: Target) -> str | None:
    """Every tile of tokens reads and dequantizes the weights again.

    On Hopper, one tile takes about half the time of Triton's kernels, so two should not lose to
    them. FP4 tensor cores need no dequantization, and leave room for one tile at most.
    """
    if target.capability == 90:
        return None  # The estimates decide, since they were fitted together with wgmma's.
    most = 2 * _TALLEST_TILE
    if problem.a_format == "fp4" and target.has_fp4_cores:
        if target.has_tensor_memory:
            return "memory is faster than dequantization here, so FP4 tensor cores should win"
        most = _TALLEST_TILE
    if problem.form == "experts":
        # Routing is uneven, so the mean stays at half of what a matrix may have.
        most = max(most, problem.count * most // 2)
    if sum(m for m, _, _ in problem.shapes) > most * len(problem.shapes):
        return f"more than {most} tokens"
    return None


FAMILY = Family("direct", "ptx", KERNELS, _CAPABILITIES, run_on=frozenset({90}), unsuited=_unsuited)
