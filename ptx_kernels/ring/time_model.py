"""How long a ring kernel takes, in microseconds.

The constants were fitted with Hopper standing in, on the 16-bit main loop. The card's published
rates scale them, and the other two main loops are scaled by their counts of instructions.
"""

import math
from types import SimpleNamespace
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.cost_model import (
    TOKENS_PER_PICK,
    bytes_saved_by_gather,
    constants_for,
    makespan,
    overflow_chance,
    soft_max,
    tiles_of,
    traffic_of,
)
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.rates import rates_of
from hybrid_fp4.core.target import WARP_SCHEDULERS, Target
from hybrid_fp4.ptx_kernels.constants import PANEL_TOKENS
from hybrid_fp4.ptx_kernels.ring.tile import TileConfig
from hybrid_fp4.ptx_kernels.stream_k import stream_last_wave


class _Step(NamedTuple):
    """One step of a kind of main loop, for 16 weight rows and one panel of tokens."""

    mmas: int
    weight_work: float
    """The instructions that make the weights' fragments, over those of the 16-bit loop."""


_STEPS = {"fp16": _Step(4, 1), "bf16": _Step(4, 1), "e4m3": _Step(4, 1.5), "fp4": _Step(2, 0.1)}


def estimate(problem: Problem, target: Target, tile: TileConfig, streams: bool) -> float:
    times, rates = constants_for("ring", target), rates_of(target)
    runs = tiles_of(problem, tile.block_m, tile.block_n(problem))
    tiles, workers = sum(run.number for run in runs), target.sms * tile.ctas_per_sm
    resident = tile.ctas_per_sm if streams else min(tile.ctas_per_sm, ceil_div(tiles, target.sms))
    widths, block_k = tile.widths(problem), tile.block_k(problem, target)

    tiles_per_expert = math.ceil(problem.tokens_per_matrix / tile.block_m)

    costs, streamed = [], 0.0
    for number, tokens, k in runs:
        width: float = max(round_up(tokens, widths.step), widths.start)
        if problem.form == "experts":
            # An expert's tiles are full but for the last, so they share its padding.
            width -= (width - tokens) * (1 - 1 / tiles_per_expert)
        stage = _stage_time(times, problem, target, tile, width, resident)
        sums = round_up(tokens, PANEL_TOKENS) * tile.weight_rows
        per_sum = times.written_sum + times.gated_sum * problem.dual
        per_sum += times.reduced_sum * tile.k_warps * (tile.k_warps > 1)
        ends = (times.tile + times.filled_stage * tile.stages(problem, target)) + per_sum * sums
        ends = (ends + times.search * (problem.form != "dense")) * rates.clock_period
        k_blocks = ceil_div(k, block_k)
        plan = stream_last_wave(tiles, k_blocks, workers) if streams else None
        if plan and plan.workers:
            number -= plan.tiles
            parts = 1 + (plan.workers % plan.tiles > 0)
            streamed = ceil_div(plan.tiles * k_blocks, plan.workers) * stage
            streamed += parts * (times.streamed_part + times.partial_sum * sums)
            streamed += times.reduce + times.added_sum * sums * (plan.workers + plan.tiles)
            streamed += times.added_part * plan.workers / plan.tiles
        costs.append((number, ends + k_blocks * stage))

    working = streamed + (makespan(costs, workers) if any(number for number, _ in costs) else 0)
    if problem.form == "experts":
        working += times.overflow * overflow_chance(problem, tile.block_m) * costs[0][1]
    weight_bytes = traffic_of(problem).weight_bytes
    working = soft_max(working, times.dram_byte * weight_bytes, times.sharpness)
    fixed = times.launch + _prepass_time(times, problem, target, tile)
    return fixed + rates.with_dram_floor(working, weight_bytes)


def copy_time(problem: Problem, target: Target) -> float:
    """The time to write a copy of each token for each of its picks, which a gather saves."""
    return rates_of(target).dram_byte * bytes_saved_by_gather(problem)


def _stage_time(
    times: SimpleNamespace,
    problem: Problem,
    target: Target,
    tile: TileConfig,
    width: float,
    resident: int,
) -> float:
    """The longest of four times: to issue the instructions, for the tensor cores to work them off,
    for L2 to deliver the bytes, and for a copy to arrive."""
    rates, mma_format = rates_of(target), tile.mma_format(problem, target)
    step, panels, row_tiles = _STEPS[mma_format], width / PANEL_TOKENS, tile.warp_row_tiles
    warps = ceil_div(tile.warps * resident, WARP_SCHEDULERS)
    mmas = step.mmas * panels * row_tiles
    copied = tile.stage_bytes(problem, target, round(width))

    warp = times.step + times.dequantize * step.weight_work * row_tiles + times.panel * panels
    warp += times.mma * mmas + times.copied_byte * copied / tile.warps
    issuing = warp * (warps + times.stall) + times.barrier
    busy = rates.with_mma_floor(issuing, warps * mmas, mma_format)
    loading = times.loaded_byte * copied * resident * rates.clock_period
    waiting = times.latency / (tile.stages(problem, target) - 1 + times.lead)
    return soft_max(busy, soft_max(loading, waiting, 2), times.overlap)


def _prepass_time(
    times: SimpleNamespace, problem: Problem, target: Target, tile: TileConfig
) -> float:
    prepass = tile.prepass(problem, target)
    if prepass is None:
        return 0.0
    traffic = traffic_of(problem)
    moved = traffic.a_bytes + traffic.a_values * (1 if prepass.in_fp8 else 2)
    moved *= TOKENS_PER_PICK if problem.a_gathered else 1
    moved += traffic.block_scales * prepass.in_fp8
    return times.launch + rates_of(target).dram_byte * moved
