"""How long a direct kernel takes, in microseconds."""

from types import SimpleNamespace

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.cost_model import constants_for, makespan, soft_max, tiles_of, traffic_of
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.rates import rates_of
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import WARP_SCHEDULERS, Target
from hybrid_fp4.ptx_kernels.direct.tile import BLOCK_K, TileConfig


def estimate(problem: Problem, target: Target, tile: TileConfig) -> float:
    """The longest of three times: to read the weights, for the busiest SM to issue its
    instructions, and for the CTAs to wait on their loads one after the other."""
    times, rates = constants_for("direct", target), rates_of(target)
    runs = tiles_of(problem, tile.block_m, tile.block_n(problem), ATOM_ROWS)
    issues, waits = [], []
    # Every CTA searches for its own tile, so the cost grows with the number of waves.
    start = times.cta + times.search * (problem.form != "dense")
    tiles, places = sum(number for number, _, _ in runs), target.sms * tile.ctas_per_sm(target)
    resident_warps = tile.warps * min(tile.ctas_per_sm(target), ceil_div(tiles, target.sms))
    wait = times.wait if tile.loads_ahead(target) else times.unhidden_wait
    mmas = tile.weight_rows // 16 * tile.block_m // 8 * BLOCK_K // 16
    for number, tokens, k in runs:
        steps = ceil_div(k, BLOCK_K)
        step = _step_time(times, tile, tokens, problem.a_format, resident_warps)
        step = rates.with_mma_floor(step, mmas / WARP_SCHEDULERS, "fp16")
        issues.append((number, steps * step + times.warp * tile.warps))
        turns = ceil_div(steps, tile.warps)
        waits.append((number, start + turns * (wait + times.lone_step * step)))
    issuing = makespan(issues, target.sms)
    waiting = makespan(waits, places)
    weight_bytes = traffic_of(problem).weight_bytes
    reading = times.dram_byte * weight_bytes
    working = soft_max(soft_max(issuing, waiting, 3), reading, times.sharpness)
    # A CTA starts early only if the launch before, probably a similar one, leaves it room.
    launch = times.launch + times.late_start * (2 * tiles > places)
    return launch + rates.with_dram_floor(working, weight_bytes)


def _step_time(
    times: SimpleNamespace, tile: TileConfig, tokens: int, a_format: str, resident_warps: int
) -> float:
    combs, panels = tile.combs, tile.block_m // 8
    loading = times.packed_panel * panels
    if a_format != "fp4":
        # L1 serves 16-bit tokens worse the more of them the SM's warps are reading.
        loading = tokens * (times.token + times.l1_token * tokens * resident_warps)
    return combs * (times.comb + times.mma * panels) + loading
