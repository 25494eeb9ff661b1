"""How long a skinny kernel takes, in microseconds. `core/cost_model.json` holds the constants."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.cost_model import CONSTANTS, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import WARP_SCHEDULERS, Target
from hybrid_fp4.ptx_kernels.skinny.tile import BLOCK_K, TileConfig

_TIMES = CONSTANTS["sm_90"]["skinny"]


def estimate(problem: Problem, target: Target, tile: TileConfig, split: int) -> float:
    """The longest of three times: to read the weights, for the busiest SM to issue its
    instructions, and for the CTAs to take their turns along K, wave after wave."""
    schedule = tile.schedule(problem)
    runs = tiles_of(problem, schedule.block_m, schedule.block_n, schedule.n_alignment)
    ctas = split * sum(number for number, _, _ in runs)
    per_sm = tile.ctas_per_sm(problem, target, split)
    search = _TIMES.search * (problem.form != "dense")
    issues, waits = [], []
    for number, tokens, k in runs:
        blocks = ceil_div(k, BLOCK_K * split)
        turns, step = ceil_div(blocks, tile.warps), _step_time(tile, tokens, problem.a_format)
        ends = tile.warps * (_TIMES.warp + _TIMES.warp_strip * tile.strips + search / 8)
        steps = blocks + _TIMES.idle_turn * (turns * tile.warps - blocks)
        issues.append((number * split, (steps * step + ends) / WARP_SCHEDULERS))
        waits.append((number * split, _TIMES.cta + search + turns * _TIMES.lone_step * step))
    working = soft_max(makespan(issues, target.sms), makespan(waits, target.sms * per_sm), 3)
    reading = _TIMES.dram_byte * traffic_of(problem).weight_bytes
    # A launch of several waves ends with one that seldom fills the GPU.
    last_wave = _TIMES.last_wave * waits[0][1] * (ctas > target.sms * per_sm)
    launch = _TIMES.launch + _first_fill_time(problem, tile, split, min(ctas / target.sms, per_sm))
    if split > 1:
        most_sums = max(run.tokens for run in runs) * tile.weight_rows
        launch += _TIMES.cluster + _TIMES.sent_sum * most_sums
    return launch + last_wave + soft_max(working, reading, _TIMES.sharpness)


def _first_fill_time(problem: Problem, tile: TileConfig, split: int, resident_ctas: float) -> float:
    """An SM's warps ask for their whole rings at once, which delays each one's first strip."""
    turns = ceil_div(problem.shapes[0][2], BLOCK_K * split * tile.warps)
    return _TIMES.first_strip * resident_ctas * tile.warps * tile.strips * min(tile.stages, turns)


def _step_time(tile: TileConfig, tokens: int, a_format: str) -> float:
    """How long one block of K occupies a warp scheduler."""
    loading = _TIMES.packed_panel * tile.panels
    if a_format != "fp4":
        loading = _TIMES.panel * tile.panels + _TIMES.token * tokens
    return tile.strips * (_TIMES.strip + _TIMES.mma * tile.panels) + loading
