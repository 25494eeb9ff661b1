"""Whether an MoE layer's first product should gather its own tokens.

Otherwise `spread` writes a copy of a token for each of its picks.
"""

import functools

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import plan, ranking, registry


@functools.lru_cache(maxsize=4096)
def pays(gathered: Problem, target: Target, backend: str) -> bool:
    problem = gathered._replace(a_picks=0)
    usual = plan.choose(problem, target, backend).kernel
    if usual.backend != "ptx":
        return False
    for family in registry.families_for("ptx", target):
        if family.copy_time and (best := ranking.best_of(family, gathered, target)):
            own = best.kernel.estimate(gathered, target)
            if own < usual.estimate(problem, target) + family.copy_time(problem):
                return True
    return False


def is_possible(gathered: Problem, target: Target, backend: str) -> bool:
    families = [family for family in registry.families_for("ptx", target) if family.copy_time]
    able = (ranking.best_of(family, gathered, target) for family in families)
    return backend in ("auto", "ptx") and any(able)
