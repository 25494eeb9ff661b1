"""The sample of each family's binaries that a run without `--full` compiles and interprets.

A build is one kernel, for one case, on one architecture. Its traits are whatever selects code:
the kind of kernel, each compile-time option, the other kernels that it launches, and the
architecture. A family's sample is a few builds that have, between them, every trait of all its
builds. No family or kernel is named here, so a family joins by being in `registry.FAMILIES`.
"""

import dataclasses
import functools
import re
from typing import NamedTuple

import pytest

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.checking.cases import (
    Case,
    all_cases,
    dense,
)
from hybrid_fp4.core.epilogue import ACTIVATIONS
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.target import ARCHITECTURES, Target
from hybrid_fp4.dispatch import registry
from hybrid_fp4.triton_kernels.versions import installed_release

TWINS = (89, 103, 110, 121)
"""These architectures get nearly the same code as sm_86, sm_100 and sm_120."""

# So few SMs that a persistent block gets several tiles.
_SMS = 3
_MOST_ROWS = 37
# Taking multiples of these off N and K leaves their alignment, and so the binary, as it was.
_N_STEP, _K_STEP = 128, 512


class Build(NamedTuple):
    kernel: Kernel
    case: Case
    target: Target

    def __str__(self):
        return f"{self.target.arch}-{self.kernel.name}-{self.case}"


def targets_of(family):
    """The architectures for which the installed compiler can build the family."""
    targets = [t for t in ARCHITECTURES.values() if t.capability in family.capabilities]
    if family.backend == "triton" and installed_release() < (3, 7):
        # Triton 3.6 brings a ptxas that does not know sm_110.
        return [target for target in targets if target.capability != 110]
    return targets


def with_twins_left_to_full(targets):
    """Test parameters, one for each target, of which the `TWINS` run only with `--full`."""
    return [
        pytest.param(
            target, id=target.arch, marks=[pytest.mark.full_only] * (target.capability in TWINS)
        )
        for target in targets
    ]


def sampled_builds(backend=None):
    """The sample of every family, or of every family of one back end."""
    families = (family for family in registry.FAMILIES if backend in (None, family.backend))
    return [build for family in families for build in sample_of(family)]


@functools.cache
def sample_of(family):
    """Keeps taking the build that adds the most traits, until no trait is missing.

    Among equals it takes the one with the most new sizes, so that tiles vary too.
    """
    traits = {build: traits_of(build) for build in candidates(family)}
    sizes = {build: set(_options(build)) for build in traits}
    missing, seen_sizes, sample = set().union(*traits.values()), set(), []
    while missing:
        best = max(traits, key=lambda b: (len(traits[b] & missing), len(sizes[b] - seen_sizes)))
        sample.append(best)
        missing -= traits[best]
        seen_sizes |= sizes[best]
    return sample


def candidates(family):
    """Every kernel on every architecture, with cases that are small enough to interpret."""
    for target in targets_of(family):
        for kernel in family.kernels:
            few_sms = target._replace(sms=max(_SMS, kernel.cluster))
            cases = all_cases(kernel, target)
            for case in [*map(_shrunk, cases), *_other_activations(kernel, cases)]:
                if kernel.declines(case.problem, few_sms) is None:
                    yield Build(kernel, case, few_sms)


def traits_of(build):
    kernel, (problem, *_), target = build
    # Without its sizes, a name gives the main loop, the route and the way that K is split.
    traits = {("kind", re.sub(r"_\d+x\d+|(?<=_[a-z])\d+", "", kernel.name))}
    traits |= {("architecture", target.arch), ("activation", problem.epilogue.activation)}
    traits |= {("form", problem.form, problem.dual), ("gathered", problem.a_gathered)}
    traits |= {("a", problem.a_format), ("out", problem.epilogue.out_format)}
    # A number can select code by being 0, 1 or more. Beyond that, it only sizes the same code.
    for entry, name, value in _options(build):
        traits.add((entry, name, min(value, 2) if isinstance(value, int) else value))
    return traits


@functools.cache
def _options(build):
    """Each compile-time option of each launch, as (entry point, name, value)."""
    options = []
    for launch in build.kernel.program(build.case.problem, build.target).launches:
        if build.kernel.backend == "ptx":
            entry, values = launch.source.entry, launch.source.defines
        else:
            # The epilogue has traits of its own, one for each of its parts.
            entry, spec = launch.function.__name__, dataclasses.replace(launch.spec, epilogue=None)
            values = vars(spec).items()
        options += [(entry, "launched", True), *((entry, *option) for option in values)]
    return options


def _shrunk(case):
    """A case that needs the same binary, but takes the interpreter only a second or two."""
    shapes = tuple(
        (min(m, _MOST_ROWS), n % _N_STEP or _N_STEP, min(k, k % _K_STEP + 2 * _K_STEP))
        for m, n, k in case.problem.shapes
    )
    rows, fewer_rows = case.problem.shapes[0][0], shapes[0][0]
    ends = case.ends and tuple(ceil_div(end * fewer_rows, rows) for end in case.ends)
    return case._replace(problem=case.problem._replace(shapes=shapes), ends=ends)


def _other_activations(kernel, cases):
    """The self-check's cases leave some activations out."""
    present = {case.problem.epilogue.activation for case in cases}
    for a_format in dict.fromkeys(case.problem.a_format for case in cases):
        for name in (name for name in ACTIVATIONS if name not in present):
            options = {"activation": name, "a_format": a_format, "allow_fp8": kernel.rounds_to_fp8}
            yield dense(19, 72, 288, bias=True, **options)
