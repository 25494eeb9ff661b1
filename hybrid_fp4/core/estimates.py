"""What the kernels' time estimates share: a problem's tiles, and how they fill the GPU."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.problem import Problem

_BYTES_PER_MICROSECOND = 4e6


class Tiles(NamedTuple):
    """Tiles that take equally long."""

    number: int
    tokens: int
    """In use, on average."""
    k: int


@functools.lru_cache(maxsize=64)
def tiles_of(problem: Problem, tokens: int, columns: int) -> tuple[Tiles, ...]:
    return tuple(
        Tiles(
            matrices * ceil_div(m, tokens) * ceil_div(n, columns),
            ceil_div(m, ceil_div(m, tokens)),
            k,
        )
        for matrices, m, n, k in _typical_products(problem)
    )


def makespan(runs: Iterable[tuple[int, float]], workers: int) -> float:
    """When workers finish, who take the longest tiles first. A run is a count and a time."""
    ordered = sorted(runs, key=lambda run: -run[1])
    before_last_wave = (sum(count for count, _ in ordered) - 1) // workers * workers
    total = 0.0
    for count, time in ordered:
        total += min(count, before_last_wave) * time / workers
        if count > before_last_wave:
            break
        before_last_wave -= count
    return max(total + time, ordered[0][1])


def with_memory_bound(problem: Problem, microseconds: float) -> float:
    """A soft maximum with the time to read the weights, so that near ties still rank."""
    return (microseconds**6 + _read_time(problem) ** 6) ** (1 / 6)


@functools.lru_cache(maxsize=4)
def _read_time(problem: Problem) -> float:
    weights = sum(matrices * n * k for matrices, _, n, k in _typical_products(problem))
    return weights * (1 + problem.dual) * NVFP4_BYTES / _BYTES_PER_MICROSECOND


def _typical_products(problem: Problem) -> list[tuple[int, int, int, int]]:
    """How many matrices have each M, N and K. Experts are taken to be chosen at random."""
    if problem.form != "experts":
        return [(problem.count, *shape) for shape in problem.shapes]
    ((m, n, k),) = problem.shapes
    in_use = min(math.ceil(problem.count * (1 - (1 - 1 / problem.count) ** m)), m)
    mean = m / in_use
    deviation = math.sqrt(max(mean - 1, 0) * (1 - 1 / in_use))
    busier = ceil_div(in_use, 2), round(mean + deviation)
    quieter = in_use // 2, max(round(mean - deviation), 1)
    return [(count, rows, n, k) for count, rows in (busier, quieter) if count]
