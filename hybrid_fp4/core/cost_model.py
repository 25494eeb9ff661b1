"""What the kernels' time estimates share: their constants, and how tiles fill the GPU.

Times are in microseconds. `scripts/fit` fits the constants to measurements.
"""

import functools
import json
import math
import statistics
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.formats import BLOCK, FLOAT_DTYPES, NVFP4_BYTES
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target

CONSTANTS_PATH = Path(__file__).with_suffix(".json")
CONSTANTS = {
    arch: {family: SimpleNamespace(**constants) for family, constants in families.items()}
    for arch, families in json.loads(CONSTANTS_PATH.read_bytes()).items()
}
"""By architecture, then by family."""

TOKENS_PER_PICK = 0.25
"""A token is taken to pick four experts, so that `warmup` finds a kernel without the number."""

_MOST_KINDS = 8
_IMBALANCE = 0.15
_QUANTILES = (-1.15, 1.15, -0.32, 0.32)  # The middles of a normal distribution's quarters.


class Tiles(NamedTuple):
    """Tiles that take equally long."""

    number: int
    tokens: int
    """The mean number of tokens in one of them."""
    k: int


class Traffic(NamedTuple):
    """What a problem must read and write."""

    weight_bytes: float
    """Only matrices that have tokens count."""
    block_scales: int
    """The number of block scales in all matrices."""
    a_values: int
    a_bytes: float
    out_bytes: int


def constants_for(family: str, target: Target) -> SimpleNamespace:
    """Where an architecture has none of its own, those of sm_89's stand-in serve, or Hopper's."""
    tables = (CONSTANTS.get(arch, {}) for arch in (target.arch, "sm_89", "sm_90"))
    return next(table[family] for table in tables if family in table)


@functools.lru_cache(maxsize=256)
def tiles_of(
    problem: Problem, block_m: int, block_n: int, n_alignment: int = 1
) -> tuple[Tiles, ...]:
    """The tiles cover N rounded up to `n_alignment`, as in a `Schedule`."""
    return tuple(
        Tiles(
            matrices * ceil_div(m, block_m) * ceil_div(round_up(n, n_alignment), block_n),
            ceil_div(m, ceil_div(m, block_m)),
            k,
        )
        for matrices, m, n, k in _typical_gemms(problem)
    )


@functools.lru_cache(maxsize=16)
def traffic_of(problem: Problem) -> Traffic:
    matrices, a_values = 1 + problem.dual, problem.activation_values
    read = sum(count * n * k for count, _, n, k in _typical_gemms(problem))
    held = problem.count * sum(n * k for _, n, k in problem.shapes)
    outputs = problem.batches * sum(m * n for m, n, _ in problem.shapes)
    return Traffic(
        matrices * read * NVFP4_BYTES,
        matrices * held // BLOCK,
        a_values,
        a_values * (NVFP4_BYTES if problem.a_format == "fp4" else 2),
        outputs * FLOAT_DTYPES[problem.epilogue.out_format].itemsize,
    )


def bytes_saved_by_gather(problem: Problem) -> float:
    """What it takes to copy each token for each of its picks."""
    traffic = traffic_of(problem)
    moved = 2 * traffic.a_values * (1 + TOKENS_PER_PICK)
    if problem.a_format == "fp4":
        # The quantizer then gets every copy too.
        moved += (2 * traffic.a_values + traffic.a_bytes) * (1 - TOKENS_PER_PICK)
    return moved


@functools.lru_cache(maxsize=256)
def overflow_chance(problem: Problem, block_m: int) -> float:
    """The chance that some expert needs more tiles than `tiles_of` gives the fullest one."""
    ((m, _, _),) = problem.shapes
    in_use, rows = _rows_per_expert(problem.count, m)
    covered = round_up(max(kind[1] for kind in _typical_gemms(problem)), block_m)
    return 1 - rows.cdf(covered + 0.5) ** in_use if rows.stdev and covered < m else 0.0


def makespan(runs: Iterable[tuple[int, float]], workers: int) -> float:
    """The time until the last worker finishes, if the longest tiles are handed out first.

    A run is a number of tiles, and the time of one.
    """
    ordered = sorted(runs, key=lambda run: -run[1])
    before_last_wave = (sum(count for count, _ in ordered) - 1) // workers * workers
    total = 0.0
    for count, time in ordered:
        total += min(count, before_last_wave) * time / workers
        if count > before_last_wave:
            break
        before_last_wave -= count
    return max(total + time, ordered[0][1])


def soft_max(first: float, second: float, sharpness: float) -> float:
    """A smooth maximum of two times. Where they are close, it is somewhat more than either."""
    longer, shorter = (first, second) if first > second else (second, first)
    return longer * (1 + (shorter / longer) ** sharpness) ** (1 / sharpness)


@functools.lru_cache(maxsize=16)
def _typical_gemms(problem: Problem) -> list[tuple[int, int, int, int]]:
    """A few kinds of GEMM that stand for the problem: how many, and their M, N and K."""
    if problem.form == "experts":
        return _typical_experts(problem.count, *problem.shapes[0])
    shapes, size = sorted(problem.shapes), ceil_div(len(problem.shapes), _MOST_KINDS)
    kinds = []
    for first in range(0, len(shapes), size):
        alike = shapes[first : first + size]
        m, n, k = (sum(sizes) // len(alike) for sizes in zip(*alike, strict=True))
        kinds.append((problem.count * len(alike), m, n, k))
    return kinds


def _typical_experts(experts: int, m: int, n: int, k: int) -> list[tuple[int, int, int, int]]:
    in_use, rows = _rows_per_expert(experts, m)
    kinds = []
    for index, quantile in enumerate(_QUANTILES):
        count = (in_use + index) // len(_QUANTILES)
        kinds.append((count, max(round(rows.mean + quantile * rows.stdev), 1), n, k))
    return [kind for kind in kinds if kind[0]]


def _rows_per_expert(experts: int, m: int) -> tuple[int, statistics.NormalDist]:
    """How many experts have rows, and the spread that the host assumes, as it never sees offsets.

    Random routing alone spreads rows by the root of the mean. Real routers have favourites, which
    adds a share of the mean.
    """
    in_use = min(math.ceil(experts * (1 - (1 - 1 / experts) ** m)), m)
    mean = m / in_use
    deviation = math.sqrt((mean - 1 + (_IMBALANCE * (mean - 1)) ** 2) * (1 - 1 / in_use))
    return in_use, statistics.NormalDist(mean, deviation)
