"""The heuristic: each family's kernel with the lowest estimate.

A family has up to hundreds of kernels, and estimating them all is most of the cost of a new
problem. So similar problems share the ranking of one representative.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.kernel import Family, Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target

_SHORT_LIST = 8
_FINALISTS = 8


class Estimated(NamedTuple):
    microseconds: float
    kernel: Kernel


def fastest_first(estimates: Iterable[Estimated]) -> list[Estimated]:
    return sorted(estimates, key=lambda estimated: estimated.microseconds)


def rank(kernels: Iterable[Kernel], problem: Problem, target: Target) -> list[Estimated]:
    """The kernels that can run the problem, with the lowest estimate first."""
    able = (kernel for kernel in kernels if kernel.declines(problem, target) is None)
    return fastest_first(Estimated(kernel.estimate(problem, target), kernel) for kernel in able)


def shortlist(family: Family, problem: Problem, target: Target) -> Iterator[Estimated]:
    """The family's best few kernels, best first. Empty only if none of them can run the problem."""
    found = False
    if problem.form != "list":
        representative = problem.with_m(rounded_m(problem.shapes[0][0]))
        # No estimate reads the card's name. Without it, a call finds the rankings of `warmup`.
        for leader in _leaders(family, representative, target._replace(name="")):
            if leader.kernel.declines(problem, target) is None:
                found = True
                yield leader
    elif len(problem.shapes) > _SHORT_LIST:
        finalists = [leader.kernel for leader in _leaders(family, _as_experts(problem), target)]
        yield from (ranked := rank(finalists, problem, target))
        found = bool(ranked)
    if not found:
        yield from rank(family.kernels, problem, target)[:_FINALISTS]


def best_of(family: Family, problem: Problem, target: Target) -> Estimated | None:
    return next(shortlist(family, problem, target), None)


def rounded_m(m: int) -> int:
    """The M whose ranking `m` shares: larger by at most an eighth, and from 512 by at most 3%.

    Below 1024 the step is at most 16, so it needs no more tiles of any height.
    """
    octave = 1 << m.bit_length() - 1
    return round_up(m, max(min(octave // 8, 16), octave // 32, 1))


def _as_experts(problem: Problem) -> Problem:
    """A long list as experts of its mean shape, which is as quick to estimate as one GEMM."""
    groups = len(problem.shapes)
    m, n, k = (ceil_div(sum(sizes), groups) for sizes in zip(*problem.shapes, strict=True))
    rows = round_up(m, 1 << max(m.bit_length() - 3, 0)) * groups
    shape = rows, round_up(n, 64), round_up(k, 128)
    return problem._replace(form="experts", shapes=(shape,), count=groups)


@functools.lru_cache(maxsize=8192)
def _leaders(family: Family, representative: Problem, target: Target) -> list[Estimated]:
    return rank(family.kernels, representative, target)[:_FINALISTS]
