"""The choice of a kernel for a problem and a target. It needs no GPU and measures nothing."""

import os
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Family, Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import probation, ranking, registry, tuning

_CHOICES = ("auto", *registry.BACKENDS)
_VARIABLE = "HYBRID_FP4_BACKEND"
_TOLERANCE = 1.02
# On Hopper, Triton takes about twice as long as the best PTX kernel. So it is a better stand-in
# than a PTX family that is further behind.
_NEAR = 2
_variable_is_set = private.variable_is_set(_VARIABLE)


class Plan(NamedTuple):
    """What `explain` returns."""

    backend: str
    kernel: str
    reason: str


class Choice(NamedTuple):
    kernel: Kernel
    reason: str

    @property
    def plan(self) -> Plan:
        return Plan(self.kernel.backend, self.kernel.name, self.reason)


def resolve_backend(backend: str) -> str:
    name = "backend"
    if backend == "auto" and _variable_is_set():
        name, backend = _VARIABLE, os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if backend not in _CHOICES:
        raise ValueError(f"{name} must be one of {', '.join(_CHOICES)}, got {backend!r}")
    return backend


def choose(problem: Problem, target: Target, backend: str) -> Choice:
    return next(choices(problem, target, backend))


def choices(problem: Problem, target: Target, backend: str) -> Iterator[Choice]:
    """The choice, then what `auto` falls back on. There is at least one, or this raises."""
    if problem.a_gathered:
        able = [family for family in registry.families_for("ptx", target) if family.copy_time]
        yield Choice(_winners(able, problem, target)[0], "it gathers the tokens itself")
    elif backend == "reference":
        yield Choice(registry.REFERENCE, "reference was forced")
    elif backend != "auto":
        yield _forced(problem, target, backend)
    elif not target.capability:
        yield Choice(registry.REFERENCE, "there is no NVIDIA GPU")
    else:
        for kernel, reason in _automatic(problem, target):
            if probation.applies_to(kernel, target):
                reason += f"; never run on {target.arch}, so it gets a self-check first"
            yield Choice(kernel, reason)


def _forced(problem: Problem, target: Target, backend: str) -> Choice:
    for kernel, reason in _measured(problem, target, backend):
        if kernel.backend == backend:
            return Choice(kernel, f"{backend} was forced; {reason}")
    if kernels := _any_that_runs(backend, problem, target):
        return Choice(kernels[0], f"{backend} was forced; {_by_heuristic(kernels[0])}")
    why = registry.refusal(backend, problem, target)
    raise UnsupportedError(f"the {backend} back end cannot run {problem}: {why}")


def _automatic(problem: Problem, target: Target) -> Iterator[Choice]:
    """Triton serves every problem. A PTX family takes over where it says that it suits."""
    yield from _measured(problem, target, "auto")
    suited = _estimated_winners(_suited("ptx", problem, target), problem, target)
    near = suited[:1]
    near += [one for one in suited[1:] if one.microseconds <= _NEAR * suited[0].microseconds]
    for _, kernel in near:
        yield Choice(kernel, f"not triton: a PTX family suits this shape; {_by_heuristic(kernel)}")
    passed_over = "not ptx: it could not be used" if suited else _why_not_ptx(problem, target)
    for kernel in _any_that_runs("triton", problem, target):
        yield Choice(kernel, f"{passed_over}; {_by_heuristic(kernel)}")
    for _, kernel in suited[len(near) :]:
        yield Choice(kernel, f"not triton: it could not be used; {_by_heuristic(kernel)}")
    yield Choice(registry.REFERENCE, registry.refusal("triton", problem, target))


def _why_not_ptx(problem: Problem, target: Target) -> str:
    reasons: dict[str | None, None] = {}
    for family in registry.families_for("ptx", target):
        if unsuited := family.unsuited(problem, target):
            reasons[f"{unsuited} ({family.name})"] = None
        else:
            reasons |= {kernel.declines(problem, target): None for kernel in family.kernels}
    return f"not ptx: {'; '.join(filter(None, reasons)) or f'it has no kernel for {target.arch}'}"


def _any_that_runs(backend: str, problem: Problem, target: Target) -> list[Kernel]:
    """The best kernel of each family that suits the problem, or else of each that can run it."""
    suited = _winners(_suited(backend, problem, target), problem, target)
    return suited or _winners(registry.families_for(backend, target), problem, target)


def _suited(backend: str, problem: Problem, target: Target) -> list[Family]:
    families = registry.families_for(backend, target)
    return [family for family in families if family.unsuited(problem, target) is None]


def _winners(families: Iterable[Family], problem: Problem, target: Target) -> list[Kernel]:
    return [one.kernel for one in _estimated_winners(families, problem, target)]


def _estimated_winners(
    families: Iterable[Family], problem: Problem, target: Target
) -> list[ranking.Estimated]:
    """One of each family, best first. Estimates can be compared only within one back end."""
    winners = filter(None, (ranking.best_of(family, problem, target) for family in families))
    return sorted(winners, key=lambda one: one.microseconds)


def _by_heuristic(kernel: Kernel) -> str:
    return f"heuristic: lowest estimate, in the {registry.family_of(kernel).name} family"


def _measured(problem: Problem, target: Target, backend: str) -> list[Choice]:
    """Where the heuristic makes no use of `allow_fp8`, an entry without it serves too."""
    own = _from_table(problem, target)
    if own or not problem.allow_fp8:
        return own
    exact = _from_table(problem._replace(allow_fp8=False), target)
    rounds = exact and choose(problem, target._replace(name=""), backend).kernel.rounds_to_fp8
    return [] if rounds else exact


def _from_table(problem: Problem, target: Target) -> list[Choice]:
    """From the card's tuning table: for this very problem, or else for the nearest M that fits."""
    if not target.name:
        return []
    if times := tuning.entries_for(target.name).get(tuning.key_of(problem)):
        reason = f"measured fastest on {target.name}"
        return [Choice(kernel, reason) for kernel in _fastest_first(times, problem, target)]
    for timed, times in tuning.neighbours(target.name, problem):
        kernels = _fastest_first(times, timed, target)
        if kernels and _carries_over(kernels[0], timed, problem, target):
            reason = f"measured fastest on {target.name} at M={timed.shapes[0][0]}"
            return [Choice(kernels[0], reason)]
    return []


def _fastest_first(times: dict[str, float], problem: Problem, target: Target) -> list[Kernel]:
    """A table may be older than the kernels, so names that no longer exist are passed over.

    Behind a kernel that now declines, the rest only lost to it, so the heuristic does better.
    """
    known = registry.kernels_by_name(target)
    kernels = [known[name] for name in sorted(times, key=times.__getitem__) if name in known]
    return list(takewhile(lambda kernel: kernel.declines(problem, target) is None, kernels))


def _carries_over(winner: Kernel, timed: Problem, problem: Problem, target: Target) -> bool:
    """Whether the kernel that won on `timed` should also beat the heuristic's on `problem`.

    It should if the change of M favours its rival no more than itself, which rules out a step in
    the number of tiles or waves. Each kernel's estimate is compared only with its own, so the two
    may be of different back ends.
    """
    rival = choose(problem, target._replace(name=""), "auto").kernel
    if winner.declines(problem, target) or rival.declines(timed, target):
        return False
    own, rivals = (k.estimate(problem, target) / k.estimate(timed, target) for k in (winner, rival))
    return own <= rivals * _TOLERANCE
