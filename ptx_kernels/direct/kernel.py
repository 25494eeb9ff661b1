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

_CAPABILITIES = frozenset({80, 86, 89, 90, 100, 103, 110, 120, 121})
_MOST_TOKENS = 32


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
    """Elsewhere the estimates decide, since they were fitted together with the other families'."""
    if problem.a_format == "fp4" and target.has_tensor_memory and target.has_fp4_cores:
        return "memory is faster than dequantization here, so FP4 tensor cores should win"
    # Each tile of tokens reads the weights again, and above this Triton may have the problem.
    if problem.tokens_per_matrix > _MOST_TOKENS and target.capability != 90:
        return f"more than {_MOST_TOKENS} tokens"
    return None


FAMILY = Family("direct", "ptx", KERNELS, _CAPABILITIES, run_on=frozenset({90}), unsuited=_unsuited)
