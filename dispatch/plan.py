"""The choice of a kernel for a problem and a target. It needs no GPU and measures nothing."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile
from typing import NamedTuple

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Family, Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target, missing_gpu
from hybrid_fp4.dispatch import heuristic, registry, tuning, verdicts

_CHOICES = ("auto", *registry.BACKENDS)
_VARIABLE = "HYBRID_FP4_BACKEND"
_TOLERANCE = 1.02
_CANDIDATES = 5
# If the best PTX kernel cannot be used, `auto` prefers Triton to a PTX family that is this many
# times slower. On Hopper, that is about how far Triton is behind.
_NEAR = 2
# Each try of a kernel that has never run on the architecture costs a self-check.
_TRIES_IN_FAMILY = 3
_variable_is_set = private.variable_is_set(_VARIABLE)


class Candidate(NamedTuple):
    kernel: str
    microseconds: float


@dataclass(frozen=True)
class Plan:
    """What `explain` returns."""

    backend: str
    kernel: str
    reason: str
    activations: str
    """The format of `a` that was assumed: "fp4", "fp16" or "bf16"."""
    candidates: list[Candidate] = field(default_factory=list, hash=False)
    """The back end's best few kernels by the heuristic, best first. Their times are estimates."""


class Choice(NamedTuple):
    kernel: Kernel
    reason: str


def resolve_backend(backend: str) -> str:
    """Checks a `backend` argument, and lets the environment variable replace "auto"."""
    if backend == "auto":
        if _variable_is_set():
            backend = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
            if backend not in _CHOICES:
                raise ValueError(
                    f"{_VARIABLE} must be one of {', '.join(_CHOICES)}, got {backend!r}"
                )
    elif not isinstance(backend, str) or not (backend in _CHOICES or _is_kernel(backend)):
        raise ValueError(
            f"backend must be one of {', '.join(_CHOICES)} or a kernel's name, got {backend!r}"
        )
    return backend


def _is_kernel(backend: str) -> bool:
    return backend in registry.all_kernel_names()


def explain(problem: Problem, target: Target, backend: str) -> Plan:
    kernel, reason = choose(problem, target, backend)
    if _is_kernel(backend):
        ranked = heuristic.rank([kernel], problem, target)
    else:
        families = _competing(kernel.backend, problem, target)
        ranked = heuristic.fastest_first(
            chain.from_iterable(heuristic.shortlist(family, problem, target) for family in families)
        )
    best = [Candidate(rival.name, round(time, 2)) for time, rival in ranked if time < math.inf]
    return Plan(kernel.backend, kernel.name, reason, problem.a_format, best[:_CANDIDATES])


def choose(problem: Problem, target: Target, backend: str) -> Choice:
    return next(choices(problem, target, backend))


def untuned_choice(problem: Problem, target: Target, backend: str = "auto") -> Kernel:
    """What the heuristic alone picks. A card with no name has no table."""
    return choose(problem, target._replace(name=""), backend).kernel


def choices(problem: Problem, target: Target, backend: str) -> Iterator[Choice]:
    """The choice, then what `auto` falls back on. There is at least one, or this raises."""
    if problem.a_gathered:
        yield measured_gather(problem, target, backend) or Choice(
            _any_that_runs("ptx", problem, target)[0], "it gathers the tokens itself"
        )
    elif backend == "reference":
        yield Choice(registry.REFERENCE, "reference was forced")
    elif _is_kernel(backend):
        yield _pinned(problem, target, backend)
    elif backend != "auto":
        yield _forced(problem, target, backend)
    elif not target.capability:
        yield Choice(registry.REFERENCE, "there is no NVIDIA GPU")
    else:
        for kernel, reason in _automatic(problem, target):
            if verdicts.is_required(kernel, target):
                reason += f"; never run on {target.arch}, so it gets a self-check first"
            yield Choice(kernel, reason)


def measured_gather(problem: Problem, target: Target, backend: str) -> Choice | None:
    """Tuning tables time only GEMMs on copied tokens. Their winner serves, if it can gather."""
    best = next(iter(_measured(problem, target, backend)), None)
    can_gather = best and best.kernel.backend == "ptx" and not best.kernel.declines(problem, target)
    return best if can_gather else None


def _pinned(problem: Problem, target: Target, name: str) -> Choice:
    kernel = registry.kernels_by_name(target).get(name)
    if kernel is None:
        why = f"it is not built for {target.arch}" if target.capability else missing_gpu(target)
    elif (refusal := kernel.declines(problem, target)) is None:
        return Choice(kernel, f"{name} was forced")
    else:
        why = refusal
    raise UnsupportedError(f"the kernel {name} cannot run {problem}: {why}")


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
    suited = _estimated_winners(registry.suited_families("ptx", problem, target), problem, target)
    near = suited[:1]
    near += [best for best in suited[1:] if best.microseconds <= _NEAR * suited[0].microseconds]
    for _, kernel in near:
        yield Choice(kernel, f"not triton: a PTX family suits this shape; {_by_heuristic(kernel)}")
        if verdicts.is_required(kernel, target):
            finalists = heuristic.shortlist(registry.family_of(kernel), problem, target)
            for _, runner_up in islice(finalists, 1, _TRIES_IN_FAMILY):
                yield Choice(runner_up, f"not {kernel.name}: it could not be used")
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
    families = _competing(backend, problem, target)
    return [best.kernel for best in _estimated_winners(families, problem, target)]


def _competing(backend: str, problem: Problem, target: Target) -> list[Family]:
    """The families that suit the problem and can run it, or else all of the back end's."""
    suited = registry.suited_families(backend, problem, target)
    can_run = any(heuristic.best_of(family, problem, target) for family in suited)
    return suited if can_run else registry.families_for(backend, target)


def _estimated_winners(
    families: Iterable[Family], problem: Problem, target: Target
) -> list[heuristic.Estimated]:
    """Each family's best kernel, best first. Estimates compare only within one back end."""
    winners = filter(None, (heuristic.best_of(family, problem, target) for family in families))
    return heuristic.fastest_first(winners)


def _by_heuristic(kernel: Kernel) -> str:
    return f"heuristic: lowest estimate, in the {registry.family_of(kernel).name} family"


def _measured(problem: Problem, target: Target, backend: str) -> list[Choice]:
    """The table's choices. An entry without `allow_fp8` serves too, unless the heuristic rounds."""
    timed = problem.ungathered()
    own = _from_table(timed, target)
    if own or not problem.allow_fp8:
        return own
    exact = _from_table(timed._replace(allow_fp8=False), target)
    rounds = exact and untuned_choice(problem, target, backend).rounds_to_fp8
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

    If the table's winner cannot run, the list is empty, and the heuristic chooses.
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
    rival = untuned_choice(problem, target)
    if winner.declines(problem, target) or rival.declines(timed, target):
        return False
    own, rivals = (k.estimate(problem, target) / k.estimate(timed, target) for k in (winner, rival))
    return own <= rivals * _TOLERANCE
