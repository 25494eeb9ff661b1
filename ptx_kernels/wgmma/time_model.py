"""How long a wgmma kernel takes, in microseconds. `core/cost_model.json` holds the constants."""

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.cost_model import (
    CONSTANTS,
    TOKENS_PER_PICK,
    bytes_saved_by_gather,
    makespan,
    overflow_chance,
    soft_max,
    tiles_of,
    traffic_of,
)
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.stream_k import stream_last_wave
from hybrid_fp4.ptx_kernels.wgmma.tile import TileConfig

BUSY_SHARE = {1: 1.0, 2: 1.0, 3: 117 / 132, 4: 120 / 132, 6: 102 / 132, 8: 120 / 132}
"""The share of the SMs that clusters of each size can occupy, as one H200's driver reported."""

_TIMES = CONSTANTS["sm_90"]["wgmma"]
# `tune` times no gather, so this is not fitted. With it, Qwen3-30B-A3B's layer starts to gather
# between 512 and 768 tokens, which is where that starts to pay on an H200.
_GATHER_SLOWDOWN = 1.04
# Without this, a prepass would win near ties with the skinny kernels. In a W4A4 layer it then loses
# up to 1.3 microseconds, on an H100 and an H200.
_DECODE_TOKENS, _DECODE_PREPASS = 16, 1.0


def estimate(
    problem: Problem, target: Target, tile: TileConfig, split: int, streams: bool
) -> float:
    block_n, parts = tile.cluster_n(problem), split * tile.k_warpgroups
    latency = _latency_per_block(problem, target, tile, split)
    runs = []
    for number, tokens, k in tiles_of(problem, tile.block_m, block_n):
        k_blocks = ceil_div(k, 128)
        per_block = _block_time(problem, tile, tokens, latency)
        main_loop = round_up(ceil_div(k_blocks, split), tile.k_warpgroups) * per_block
        if tile.overlaps:
            # Warpgroups with few MMAs in flight make up less for the one that has finished.
            hiding = min(tile.consumers, tile.registers(problem).fragments)
            saved = _TIMES.overlap - _TIMES.overlap_unhidden / hiding
            main_loop = k_blocks * per_block * (1 - saved / tile.row_warpgroups)
        runs.append((number, main_loop + _tile_overhead(problem, tile, tokens, parts)))
    clusters = max(int(target.sms * BUSY_SHARE[split]) // split, 1)
    busy, after = makespan(runs, clusters), 0.0
    tiles = sum(number for number, _ in runs)
    if problem.form == "experts":
        busy += _routing_time(problem, tile, parts, runs, clusters, busy)
    if parts > 1:
        # Such CTAs are not persistent, so each wave starts with an empty pipeline.
        busy += _TIMES.further_wave * ((tiles - 1) // clusters)
    if streams:
        ((_, whole_tile),) = runs
        plan = stream_last_wave(tiles, ceil_div(k, tile.block_k(problem)), target.sms)
        after = _TIMES.reduce
        if plan.workers:
            parts_each = 1 if plan.workers % plan.tiles == 0 else 2
            partial_sums = parts_each * tile.block_m * tile.weight_rows
            busy = plan.first_tile // target.sms * whole_tile + _TIMES.partial_sum * partial_sums
            # Workers at different places along K do not share their loads in L2.
            unshared = _TIMES.unshared * (parts_each > 1 and tokens < problem.shapes[0][0])
            busy += plan.tiles / plan.workers * main_loop * (1 + unshared)
            busy += _TIMES.streamed_part * parts_each
            after += _TIMES.reduced_sum * partial_sums * plan.workers
    traffic = traffic_of(problem)
    # All CTAs wait for their first weights at once. Those with the same rows share them.
    sharers = ceil_div(problem.shapes[0][0], tile.block_m) if problem.form == "dense" else 1
    busy_share = 1.0 if streams else min(tiles * split / target.sms, 1.0)
    before = _TIMES.launch + _TIMES.first_row * tile.weight_rows * busy_share / sharers
    # A CTA starts early only if the launch before, probably a similar one, leaves it an SM.
    before += _TIMES.late_start * (2 * tiles > clusters or streams)
    before += _TIMES.search * (problem.form != "dense") + _TIMES.fused * (tile.route == "fused")
    moved = traffic.weight_bytes + _TIMES.io_share * (traffic.a_bytes + traffic.out_bytes)
    body = soft_max(busy, _TIMES.dram_byte * moved, _TIMES.sharpness)
    body *= _GATHER_SLOWDOWN if problem.a_gathered else 1.0
    return _prepass_time(problem, target, tile) + before + body + after


def copy_time(problem: Problem, target: Target) -> float:
    """The time to write a copy of each token for each of its picks, which a gather saves."""
    return _TIMES.prepass_byte * bytes_saved_by_gather(problem) / target.dram_speedup


def _routing_time(
    problem: Problem,
    tile: TileConfig,
    parts: int,
    runs: list[tuple[int, float]],
    clusters: int,
    busy: float,
) -> float:
    """What real offsets add, on average, to `busy`: the makespan of the tiles the host assumes."""
    tiles, times = sum(number for number, _ in runs), [time for _, time in runs]
    if tiles > clusters:
        # Their number is a guess, so a last wave that is just full may well overflow.
        overflow = (makespan(runs, max(clusters - 1, 1)) - busy) / 2
        # The GPU does not sort these tiles, so some workers get more of the long ones.
        return overflow + _TIMES.unsorted * (max(times) - min(times))
    ((_, n, _),) = problem.shapes
    if tiles + ceil_div(n, tile.block_n(problem)) <= clusters:
        return 0.0
    # The only wave has no room for one more tile of tokens.
    second_wave = _TIMES.overflow * min(times) + _TIMES.further_wave * (parts > 1)
    return overflow_chance(problem, tile.block_m) * second_wave


def _latency_per_block(problem: Problem, target: Target, tile: TileConfig, split: int) -> float:
    """Few tiles share a group's weights, so the stages in flight must cover DRAM's latency."""
    if problem.form == "dense":
        return 0.0
    stages_in_flight = tile.memory(problem, target, split).stages - 1
    return _TIMES.latency * 128 / (stages_in_flight * tile.block_k(problem))


def _block_time(problem: Problem, tile: TileConfig, tokens: int, latency: float) -> float:
    """The time for 128 values of K: that of the MMAs, the instruction issue or the loads."""
    width = next(width for width in tile.widths(problem) if width >= tokens)
    mma = _TIMES.mma_token * width
    if tile.route == "fp8":
        mma = _TIMES.fp8_mma_token * width
        issue = _TIMES.fp8_dequantize + _TIMES.fp8_issue_token * width
    elif not tile.uses_wgmma:
        issue = _TIMES.warp_mma + _TIMES.warp_mma_token * width
    else:
        dequantize = _TIMES.dequantize if tile.is_permuted(problem) else _TIMES.dequantize_natural
        issue = dequantize + _TIMES.issue_token * width
    mma += _TIMES.mma_gap / tile.consumers
    issue += _TIMES.unhidden / tile.consumers
    issue += _TIMES.stage * 128 / tile.block_k(problem)
    issue *= tile.row_warpgroups
    loads = _TIMES.loaded_byte * (tokens * 128 * tile.token_bytes + tile.weight_rows * 72)
    if tile.route == "fused":
        is_packed = problem.a_format == "fp4"
        issue += (_TIMES.unpacked_token if is_packed else _TIMES.converted_token) * tokens
        loads = max(loads, _TIMES.converter + _TIMES.converter_token * tokens)
    loads = soft_max(loads, latency, 2)
    return soft_max(soft_max(mma * tile.row_warpgroups, issue, 16), loads, 16)


def _tile_overhead(problem: Problem, tile: TileConfig, tokens: int, parts: int) -> float:
    sums = tokens * tile.weight_rows
    if parts == 1:
        per_sum = _TIMES.gated_sum if problem.dual else _TIMES.written_sum
        return _TIMES.tile + (per_sum + _TIMES.scaled_sum * (tile.route == "fp8")) * sums
    if tile.overlaps:
        return _TIMES.overlap_end + _TIMES.overlap_sum * sums
    split = parts // tile.k_warpgroups
    time = _TIMES.split + _TIMES.split_sum * sums / split
    if tile.k_warpgroups > 1:
        time += _TIMES.swapped_sum * sums
    if split > 1:
        time += _TIMES.cluster * split + _TIMES.sent_sum * sums * (1 - 1 / split)
    return time


def _prepass_time(problem: Problem, target: Target, tile: TileConfig) -> float:
    if not tile.has_prepass(problem):
        return 0.0
    traffic = traffic_of(problem)
    moved = _TIMES.prepass_byte * (traffic.a_bytes + traffic.a_values * tile.token_bytes)
    moved *= TOKENS_PER_PICK if problem.a_gathered else 1
    if tile.route != "fp8":
        is_decode = problem.form == "dense" and problem.shapes[0][0] <= _DECODE_TOKENS
        return _TIMES.prepass + _DECODE_PREPASS * is_decode + moved / target.dram_speedup
    moved += _TIMES.scanned_byte * traffic.block_scales
    return _TIMES.fp8_prepass + moved / target.dram_speedup
