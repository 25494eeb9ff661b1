"""The configuration of each half, and the choice among them."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.target import Target

BLOCK_K = 128
MOST_WARPS = 16


class TileConfig(NamedTuple):
    runs: int
    """Sets of 8 weight rows, in each matrix."""
    depth: int
    """Blocks of K whose loads are in flight."""
    k_warps: int
    """Warps that split the K of one pick."""
    mode: int = 0
    registers: int = 128
    carveout: int | None = None
    fl: int = 0
    pad: int = 0
    trace: int = 0


def token_bytes(picks: int, k: int) -> int:
    return picks * round_up(k, BLOCK_K) * 2


def choose(problem: MoeProblem, target: Target) -> tuple[TileConfig, TileConfig]:
    return TileConfig(4, 1, 4), TileConfig(2, 3, MOST_WARPS // problem.top_k)
