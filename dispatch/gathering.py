"""Whether an MoE layer's first product should gather its own tokens.

Otherwise `spread` writes a copy of a token for each of its picks.
"""

import functools

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import plan, ranking, registry


@functools.lru_cache(maxsize=4096)
def pays(gathered: Problem, target: Target, backend: str) -> bool:
    usual = plan.choose(gathered.ungathered(), target, backend).kernel
    return usual.backend == "ptx" and is_estimated_faster(gathered, target, backend)


def is_estimated_faster(gathered: Problem, target: Target, backend: str) -> bool:
    """By the heuristic alone, and the same for all M that share a ranking.

    So `warmup` can tell which of the two products each M gets, and need not compile both.
    """
    if backend not in ("auto", "ptx"):
        return False
    stand_in = gathered.with_m(ranking.rounded_m(gathered.shapes[0][0]))
    copied = stand_in.ungathered()
    for family in registry.families_for("ptx", target):
        if family.copy_time and (best := ranking.best_of(family, stand_in, target)):
            usual = plan.choose(copied, target._replace(name=""), backend).kernel
            with_copy = usual.estimate(copied, target) + family.copy_time(copied, target)
            if usual.backend == "ptx" and best.microseconds < with_copy:
                return True
    return False
