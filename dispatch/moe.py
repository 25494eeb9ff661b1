"""The choice of how an MoE layer runs.

For few tokens, each pick is a GEMV. Otherwise the picks are sorted, and the first GEMM either
gathers each pick's token itself, or reads copies that `spread` has written.
"""

import functools
from typing import NamedTuple

from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import heuristic, registry
from hybrid_fp4.dispatch.plan import choose, untuned_choice


class MoePlan(NamedTuple):
    """The GEMMs that an MoE layer launches, between sorting the picks and the weighted sum."""

    gate_up: Problem
    down: Problem

    @classmethod
    def copying(cls, problem: MoeProblem) -> "MoePlan":
        return cls(problem.gate_up, problem.down)

    @classmethod
    def gathering(cls, problem: MoeProblem) -> "MoePlan":
        return cls(problem.gate_up._replace(a_picks=problem.top_k), problem.down)

    @property
    def gemms(self) -> list[Problem]:
        return [self.gate_up, self.down]


@functools.lru_cache(maxsize=4096)
def should_run_gemvs(problem: MoeProblem, target: Target, backend: str) -> bool:
    """Not where a tuning table has found Triton's GEMM faster than every PTX kernel."""
    if backend not in ("auto", "ptx") or not registry.MOE_GEMV.suits(problem, target):
        return False
    return choose(problem.gate_up, target, backend).kernel.backend == "ptx"


def plan(problem: MoeProblem, target: Target, backend: str) -> MoePlan:
    gathering = MoePlan.gathering(problem)
    if all(problem.gate_up.shapes[0]) and should_gather(gathering.gate_up, target, backend):
        return gathering
    return MoePlan.copying(problem)


@functools.lru_cache(maxsize=4096)
def should_gather(gathered: Problem, target: Target, backend: str) -> bool:
    usual = choose(gathered.ungathered(), target, backend).kernel
    if usual.backend != "ptx" or not is_estimated_faster(gathered, target, backend):
        return False
    # A tuning table overrules the estimates, if it has found a family that cannot gather faster.
    estimated = untuned_choice(gathered.ungathered(), target, backend)
    return usual == estimated or registry.family_of(usual).copy_time is not None


def is_estimated_faster(gathered: Problem, target: Target, backend: str) -> bool:
    """Whether the heuristic prefers the gather.

    The answer is the same for every M that `heuristic.rounded_m` maps to one value. So `warmup`
    can tell which of the two GEMMs each M gets, and need not compile both.
    """
    if backend not in ("auto", "ptx"):
        return False
    representative = gathered.with_m(heuristic.rounded_m(gathered.shapes[0][0]))
    copied = representative.ungathered()
    for family in registry.suited_families("ptx", representative, target):
        if family.copy_time and (best := heuristic.best_of(family, representative, target)):
            usual = untuned_choice(copied, target, backend)
            with_copy = usual.estimate(copied, target) + family.copy_time(copied, target)
            if usual.backend == "ptx" and best.microseconds < with_copy:
                return True
    return False
