"""Fits the constants of the kernels' time estimates to the times that `tune --times` wrote.

`python -m hybrid_fp4.bench.fitting TIMES...` rewrites `core/cost_model.json`, for each family that
the files hold. `scripts/fit` measures and then fits.
"""

import copy
import itertools
import json
import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hybrid_fp4.bench.suites import Job, parse_shape
from hybrid_fp4.core.cost_model import CONSTANTS, CONSTANTS_PATH, constants_for
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import registry

# A constant that the samples say nothing about stays near where it was.
_PRIOR_WEIGHT = 0.02
# An error beyond this share of a time counts only linearly, so that outliers do not steer the fit.
_OUTLIER = 0.03
# Kernels whose estimates differ by about this share both count as chosen, so the loss is smooth.
_TIE = 0.015
_CHOICE_WEIGHT = 8
_ELEMENTWISE = 1.8  # The microseconds that `--with-elementwise` adds to a call on an H200.


class Sample(NamedTuple):
    problem: Problem
    target: Target
    kernel: Kernel
    microseconds: float
    with_elementwise: bool = False

    def estimate(self) -> float:
        own = self.kernel.estimate(self.problem, self.target)
        return own + _ELEMENTWISE * self.with_elementwise


def append_samples(path: Path, job: Job, target: Target, times: Mapping[Kernel, float]) -> None:
    """One line of JSON for each kernel."""
    problem = job.problem
    with path.open("a") as file:
        for kernel, time in times.items():
            fields = [str(problem), problem.a_format, list(target), kernel.name, round(time, 2)]
            print(json.dumps([*fields, job.with_elementwise]), file=file)


def read_samples(paths: Iterable[Path]) -> list[Sample]:
    """Kernels that no longer exist, or no longer take their problem, are passed over."""
    kernels = {kernel.name: kernel for family in registry.FAMILIES for kernel in family.kernels}
    samples = []
    for path in paths:
        for line in path.read_text().splitlines():
            shape, a_format, target, name, *timing = json.loads(line)
            if name in kernels:
                problem = parse_shape(shape, a_format)._replace(allow_fp8=True)
                samples.append(Sample(problem, _target_from(target), kernels[name], *timing))
    return [s for s in samples if s.kernel.declines(s.problem, s.target) is None]


def _target_from(fields: list[Any]) -> Target:
    stand_in = dict(zip(Target._fields, fields, strict=False)).get("stand_in")
    card = Target(*fields[:3]).with_card(fields[3])
    return card._replace(stand_in=stand_in and _target_from(stand_in))


def fit(samples: Sequence[Sample], tables: Sequence[SimpleNamespace]) -> None:
    """Changes `tables` in place. The samples are of one back end.

    Only the ranking within a problem matters. So the error that all of a problem's kernels share
    counts little, and a kernel counts less the further it is from winning. What the choice
    loses against the best kernel counts most.
    """
    from scipy.optimize import least_squares

    slots = [(table, name) for table in tables for name in vars(table)]
    start = np.log([getattr(table, name) for table, name in slots])
    measured = np.log([sample.microseconds for sample in samples])
    weights, contest_of = np.zeros(len(samples)), np.zeros(len(samples), dtype=int)
    rivals = []
    for index, members in enumerate(_by_problem(samples)):
        exact = [at for at in members if not samples[at].kernel.rounds_to_fp8]
        rivals += [
            np.array(kernels) for kernels in dict.fromkeys(map(tuple, (exact, members))) if kernels
        ]
        contest_of[members] = index
        for in_fp8 in {samples[at].kernel.rounds_to_fp8 for at in members}:
            alike = [at for at in members if samples[at].kernel.rounds_to_fp8 == in_fp8]
            weights[alike] = np.exp(3 * (measured[alike].min() - measured[alike]))

    def residuals(logs: np.ndarray) -> np.ndarray:
        for (table, name), value in zip(slots, np.exp(logs).tolist(), strict=True):
            setattr(table, name, value)
        estimated = np.log([sample.estimate() for sample in samples])
        losses = [_CHOICE_WEIGHT * _loss_of_choice(estimated[at], measured[at]) for at in rivals]
        errors = estimated - measured
        shared = np.bincount(contest_of, errors * weights) / np.bincount(contest_of, weights)
        errors -= 0.7 * shared[contest_of]
        return np.concatenate([errors * weights, losses, _PRIOR_WEIGHT * (logs - start)])

    bounds = start - 3, start + 3
    found = least_squares(
        residuals, start, bounds=bounds, loss="soft_l1", f_scale=_OUTLIER, max_nfev=15
    )
    for (table, name), log in zip(slots, found.x, strict=True):
        setattr(table, name, float(f"{math.exp(log):.3g}"))


def _loss_of_choice(estimated: np.ndarray, measured: np.ndarray) -> float:
    """The arguments are logarithms of times, and the result is that of a ratio."""
    chosen = np.exp((estimated.min() - estimated) / _TIE)
    return float(np.average(measured - measured.min(), weights=chosen))


def regrets(samples: Sequence[Sample]) -> list[float]:
    """For each problem, the time of the kernel with the lowest estimate over the best time."""
    contests = ([samples[at] for at in members] for members in _by_problem(samples))
    return [
        min(contest, key=Sample.estimate).microseconds / min(s.microseconds for s in contest)
        for contest in contests
    ]


def _by_problem(samples: Sequence[Sample]) -> list[list[int]]:
    indices = defaultdict(list)
    for index, sample in enumerate(samples):
        indices[sample.problem, sample.target, sample.with_elementwise].append(index)
    return list(indices.values())


def _one_of_each_arch(samples: Sequence[Sample]) -> list[Target]:
    return list({sample.target.arch: sample.target for sample in samples}.values())


def _own_constants(target: Target, samples: Sequence[Sample]) -> list[SimpleNamespace]:
    """An architecture that has none yet starts from a copy of those that it has been using."""
    tables = CONSTANTS.setdefault(target.arch, {})
    names = dict.fromkeys(registry.family_of(sample.kernel).name for sample in samples)
    return [
        tables.setdefault(name, copy.copy(constants_for(name, target)))
        for name in names
        if any(name in families for families in CONSTANTS.values())
    ]


def main(paths: Sequence[str]) -> None:
    samples = read_samples(map(Path, paths))
    for target, backend in itertools.product(_one_of_each_arch(samples), registry.GPU_BACKENDS):
        alike = (sample for sample in samples if sample.target.arch == target.arch)
        if own := [sample for sample in alike if sample.kernel.backend == backend]:
            fit(own, _own_constants(target, own))
            ratios = regrets([sample for sample in own if not sample.kernel.rounds_to_fp8])
            print(
                f"{target.arch}, {backend}: on {len(ratios)} problems, the heuristic's exact "
                f"kernel takes {statistics.geometric_mean(ratios):.3f} times as long as the best, "
                f"and at worst {max(ratios):.2f} times."
            )
    CONSTANTS_PATH.write_text(json.dumps(CONSTANTS, indent=2, default=vars) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
