"""How long a tcgen05 kernel should take. Every constant is assumed, and none was fitted.

They follow from a B200's data sheet and from the times that others have published for it.
"""

import math
from collections.abc import Iterator

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.cost_model import Tiles, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.problem import MAX_ROWS, Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.tcgen05.tile import BLOCK_K, ROW_BYTES, TMEM_LANES, TileConfig

_CYCLES_PER_US = 1800
_MMA_CYCLES_PER_COLUMN = 2  # For one stage.
_LOADED_BYTES_PER_CYCLE = 56  # From L2 to one SM.
_DRAM_BYTES_PER_CYCLE = 3900
_SHARPNESS = 6
_ROW_WRITER_CYCLES = 8  # For each accumulator column.
_COLUMN_WRITER_CYCLES = 16
_START_CYCLES = 3600
_SPLIT_CYCLES = 900
_SENDER_CYCLES = 50
_SENT_CYCLES_PER_COLUMN = 16
_BUSY_SHARE = {1: 1.0, 2: 1.0, 3: 132 / 148, 4: 132 / 148, 6: 120 / 148, 8: 120 / 148}
"""The share of the SMs that clusters of each size can occupy."""
_FIRST_ROWS = (0, 32, 64, 96)
"""Where in its atom an expert may start."""


def estimate(problem: Problem, target: Target, tile: TileConfig, split: int) -> float:
    """The longer of two times: for the busiest SM to finish its tiles, and to read the weights."""
    experts = problem.count if problem.form == "experts" else 1
    if tile.cta_group == 2 and all(m <= experts * TMEM_LANES for m, _, _ in problem.shapes):
        return math.inf  # The second CTA would mostly multiply zeros.
    matrices, cluster = 1 + problem.dual, tile.cta_group * split
    runs, last_epilogue = [], 0.0
    for number, tokens, k in _tiles(problem, tile):
        main_loop = ceil_div(ceil_div(k, BLOCK_K), split) * _stage_cycles(tile, matrices, tokens)
        columns = matrices * (tokens if tile.swap_ab else tile.block_n)
        epilogue = columns * (_COLUMN_WRITER_CYCLES if tile.swap_ab else _ROW_WRITER_CYCLES)
        if split > 1:
            # Each tile has CTAs of its own, so nothing overlaps its start or its end.
            sending = columns * _SENT_CYCLES_PER_COLUMN * (split - 1) / split
            ending = _SPLIT_CYCLES + sending + split * _SENDER_CYCLES + epilogue / split
            runs.append((number, _START_CYCLES + main_loop + ending))
        else:
            runs.append((number, max(main_loop, epilogue)))
            last_epilogue = max(last_epilogue, epilogue)
    busiest = makespan(runs, max(int(target.sms * _BUSY_SHARE[cluster]) // cluster, 1))
    if split == 1:
        busiest += _START_CYCLES + last_epilogue
    reading = _START_CYCLES + traffic_of(problem).weight_bytes / _DRAM_BYTES_PER_CYCLE
    return soft_max(busiest, reading, _SHARPNESS) / _CYCLES_PER_US


def _tiles(problem: Problem, tile: TileConfig) -> Iterator[Tiles]:
    if tile.swap_ab or problem.form != "experts":
        yield from tiles_of(problem, tile.block_m, tile.block_n)
        return
    # An expert's tiles also cover the rows before it in its first atom.
    for columns, rows, k in tiles_of(problem, MAX_ROWS, tile.block_n):
        down = sum(ceil_div(first + rows, tile.block_m) for first in _FIRST_ROWS)
        tokens = min(problem.shapes[0][0], tile.block_m)
        yield Tiles(ceil_div(columns * down, len(_FIRST_ROWS)), tokens, k)


def _stage_cycles(tile: TileConfig, matrices: int, tokens: int) -> float:
    """The longer of a stage's MMAs and its loads. Rows that TMA fills with zeros cost half."""
    rows = round_up(ceil_div(tokens, tile.cta_group), tile.token_box_rows)
    unused = tile.block_m // tile.cta_group - (rows + min(tokens, rows)) / 2
    loads = (tile.stage_bytes(matrices) - unused * ROW_BYTES) / _LOADED_BYTES_PER_CYCLE
    return max(loads, matrices * (rows if tile.swap_ab else tile.block_n) * _MMA_CYCLES_PER_COLUMN)
