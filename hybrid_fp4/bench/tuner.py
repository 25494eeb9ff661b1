"""Times the candidate kernels of a problem."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from hybrid_fp4.bench.measure import checked_error
from hybrid_fp4.bench.roofline import measure_roofline
from hybrid_fp4.bench.suites import Job
from hybrid_fp4.bench.timing import LEAST_ROTATED_BYTES, time_contenders
from hybrid_fp4.bench.workload import Workload
from hybrid_fp4.core.errors import ClusterTooLargeError
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import precompile, registry
from hybrid_fp4.dispatch.compile import build_all
from hybrid_fp4.dispatch.plan import untuned_choice

_TIMED_TOGETHER = 16
_ROUNDS = 3
_NEAR = 2


def shortlist(
    problem: Problem, target: Target, count: int, backends: Sequence[str]
) -> list[Kernel]:
    """The `count` most promising exact kernels of each back end, and as many that round to FP8.

    So is the first of each family that comes near. Otherwise a family whose estimates are too high
    would never be timed, and no fit could correct them.
    """
    kernels = [untuned_choice(problem, target)]
    for backend in backends:
        ranked = registry.candidates(backend, problem, target)
        for in_fp8 in (False, True):
            kernels += [kernel for kernel in ranked if kernel.rounds_to_fp8 == in_fp8][:count]
        firsts = {registry.family_of(kernel): kernel for kernel in reversed(ranked)}
        times = {kernel: kernel.estimate(problem, target) for kernel in firsts.values()}
        kernels += [kernel for kernel in times if times[kernel] < _NEAR * min(times.values())]
    return list(dict.fromkeys(kernels))


def keep_usable(
    shortlists: Mapping[Problem, list[Kernel]],
    target: Target,
    device: torch.device,
    table: Path | None,
) -> dict[Problem, list[Kernel]]:
    """Compiles the kernels, and leaves out a problem that has none left.

    A kernel that crashes or hangs must do so in the self-check's child, not while it is timed.
    """
    work = [(kernel, problem) for problem, kernels in shortlists.items() for kernel in kernels]
    if target.stand_in:
        build_all(work, target)
        return dict(shortlists)
    if unusable := precompile.build_and_check(work, target, device):
        warnings.warn(
            f"hybrid_fp4 tunes without {len(unusable)} kernels that did not compile or failed "
            f"their self-check. `hybrid-fp4 check` says why; once that is fixed, delete {table}",
            stacklevel=4,
        )
    return {
        problem: usable
        for problem, kernels in shortlists.items()
        if (usable := [kernel for kernel in kernels if kernel not in unusable])
    }


def time_kernels(
    job: Job, kernels: Sequence[Kernel], target: Target, device: torch.device
) -> dict[Kernel, float]:
    """Microseconds, fastest first. Each kernel's result is checked before it is timed."""
    problem = job.problem
    workload = Workload(problem, device, job.expert_rows)
    floor = measure_roofline(device, problem.a_format).floor(workload)
    times: dict[Kernel, float] = {}
    for first in range(0, len(kernels), _TIMED_TOGETHER):
        contenders = {
            kernel: workload.through_runner(kernel.load(problem, target, device))
            for kernel in kernels[first : first + _TIMED_TOGETHER]
        }
        for kernel, contender in list(contenders.items()):
            try:
                checked_error(kernel.name, contender, workload, kernel.rounds_to_fp8)
            except ClusterTooLargeError:
                del contenders[kernel]
        # A ranking needs no more, and a model may fill most of the GPU.
        times |= time_contenders(
            contenders, floor, _ROUNDS, job.with_elementwise, LEAST_ROTATED_BYTES
        )
    return dict(sorted(times.items(), key=lambda item: item[1]))


def table_entry(times: dict[Kernel, float]) -> dict[str, float]:
    """Each back end's fastest kernel."""
    fastest: dict[str, Kernel] = {}
    for kernel in times:
        fastest.setdefault(kernel.backend, kernel)
    return {kernel.name: round(times[kernel], 2) for kernel in fastest.values()}
