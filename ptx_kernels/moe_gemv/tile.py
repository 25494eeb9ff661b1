"""The configuration of each half, and the choice among them."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target

BLOCK_K = 128
MOST_WARPS = 16

_RUN_ROWS = 8
_LONG_K = 12288  # Over all of a token's picks.
_REGISTERS_PER_SM = 65536
_MOST_REGISTERS = _REGISTERS_PER_SM // (MOST_WARPS * 32)
_REGISTERS = {(2, 1): 64, (2, 2): 64, (4, 1): 80, (4, 2): 96, (8, 1): 120}
"""With bf16 tokens, by the runs of all matrices and the depth."""
_SPARE_REGISTERS = {"bf16": 0, "fp16": 8, "fp4": 24}


class TileConfig(NamedTuple):
    runs: int
    """Sets of 8 weight rows, in each matrix."""
    depth: int
    """Blocks of K whose loads are in flight."""
    k_warps: int
    """Warps that split the K of one pick."""

    def ctas(self, rows: int, n: int) -> int:
        return rows * round_up(n, ATOM_ROWS) // (self.runs * _RUN_ROWS)

    def registers(self, layer: MoeProblem, half: Problem) -> int:
        """Left alone, ptxas would take so many that the two halves could not share an SM."""
        if half is layer.gate_up and not half.dual:
            return _MOST_REGISTERS  # With no gate, ptxas spills at many of the lower limits.
        spare = _SPARE_REGISTERS[half.a_format] + 16 * (layer.gate_up.epilogue.out_format == "fp32")
        return min(_REGISTERS[self.runs * (1 + half.dual), self.depth] + spare, _MOST_REGISTERS)


def token_bytes(picks: int, k: int) -> int:
    return picks * round_up(k, BLOCK_K) * 2


def choose(problem: MoeProblem, target: Target) -> tuple[TileConfig, TileConfig]:
    """These rules follow timings of the tiles on an H200 and an H100."""
    return _for_gate_up(problem, target), _for_down(problem, target)


def _for_gate_up(layer: MoeProblem, target: Target) -> TileConfig:
    """The tile with the most loads in flight whose CTAs all run at once, if there is one."""
    ((picks, n, _),) = layer.gate_up.shapes
    if TileConfig(2, 2, 8).ctas(picks, n) <= target.sms:
        return TileConfig(2, 2, 8)
    for tile in (TileConfig(2, 2, 4), TileConfig(2, 1, 4)):
        per_sm = _REGISTERS_PER_SM // (tile.registers(layer, layer.gate_up) * tile.k_warps * 32)
        if tile.ctas(picks, n) <= per_sm * target.sms:
            return tile
    return TileConfig(4, 1, 4)


def _for_down(layer: MoeProblem, target: Target) -> TileConfig:
    """8 warps fit beside the first half's CTAs, and so start early. 16 warps finish sooner."""
    ((picks, n, k),), top_k = layer.down.shapes, layer.top_k
    waves = TileConfig(2, 2, 1).ctas(picks // top_k, n) / target.sms
    # In W4A4 every CTA quantizes all of its tokens, so there should be fewer CTAs.
    is_tall = layer.down.a_format == "fp4" and waves > 1
    has_most_warps = 1 < waves <= 2 or (top_k * k > _LONG_K and not is_tall)
    k_warps = max((MOST_WARPS if has_most_warps else MOST_WARPS // 2) // top_k, 1)
    return TileConfig(4, 1, k_warps) if is_tall else TileConfig(2, 2, k_warps)
