"""Compiles, checks and loads every kernel that a GEMM can get, whatever its M."""

from collections.abc import Iterator, Mapping

import torch
from tqdm import tqdm

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.target import Target, target_of
from hybrid_fp4.dispatch import heuristic, moe, nvfp4_output, runners, tuning, verdicts
from hybrid_fp4.dispatch.compile import build_all, build_cases
from hybrid_fp4.dispatch.plan import choices, choose, measured_gather, resolve_backend
from hybrid_fp4.dispatch.self_check import CannotCheckError
from hybrid_fp4.ptx_kernels.moe_gemv.kernel import MOST_TOKENS
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing

Work = list[tuple[Kernel, Problem]]


def prepare(most_rows: Mapping[Problem, int], device: torch.device) -> None:
    """For each problem, with any M up to its limit. `device` must be current."""
    target, backend = target_of(device), resolve_backend("auto")
    unusable: set[Kernel] = set()
    while True:
        work = needed(most_rows, target, backend, unusable)
        if backend != "auto":
            _build(work, target)
            break
        if not (failed := build_and_check(work, target, device)):
            break
        unusable |= failed
    # This also gives the warning or the error of a kernel that could not be used.
    for _, problem in work:
        runners.runner_for(problem, device, backend)


def prepare_gemvs(layer: MoeProblem, max_tokens: int, device: torch.device) -> None:
    """For up to `max_tokens` tokens, each with up to `layer.top_k` picks."""
    target, backend = target_of(device), resolve_backend("auto")
    for tokens in range(1, min(max_tokens, MOST_TOKENS) + 1):
        for top_k in range(1, layer.top_k + 1):
            problem = MoeProblem(
                layer.gate_up.with_m(tokens * top_k), layer.down.with_m(tokens * top_k), top_k
            )
            if moe.should_run_gemvs(problem, target, backend):
                # The router's types are run-time arguments, so any will do.
                runners.moe_gemv_for(problem, Routing(True, "fp32", top_k), device, backend)


def build_and_check(work: Work, target: Target, device: torch.device) -> set[Kernel]:
    """Returns the kernels that cannot be compiled here, or that fail their self-check."""
    failed = _build(work, target)
    return failed | _check({kernel for kernel, _ in work} - failed, target, device)


def needed(
    most_rows: Mapping[Problem, int], target: Target, backend: str, unusable: set[Kernel]
) -> Work:
    """Each problem's kernels, each with the smallest and the largest M that gets it.

    For a gathered problem, that includes the GEMM on copied tokens, wherever it is the faster.
    """
    work: Work = []
    for problem, limit in most_rows.items():
        served: dict[tuple[Kernel, bool], list[Problem]] = {}
        for sized, card in _samples(problem.unquantized(), limit, target, backend):
            jobs = (job for job in _attempts(sized, card, backend) if job[0] not in unusable)
            if job := next(jobs, None):
                kernel, posed = job
                wanted = posed._replace(quantizes_out=problem.quantizes_out)
                own = nvfp4_output.as_run_by(kernel, wanted, target)
                served.setdefault((kernel, posed.a_gathered), []).append(own)
        for (kernel, _), problems in served.items():
            work += [
                (kernel, pick(problems, key=lambda posed: posed.shapes)) for pick in (min, max)
            ]
    return list(dict.fromkeys(work))


def _attempts(problem: Problem, target: Target, backend: str) -> Iterator[tuple[Kernel, Problem]]:
    """In the order that a call tries them. The winner of a card's table may gather at any M."""
    if problem.a_gathered and (target.name or moe.is_estimated_faster(problem, target, backend)):
        yield choose(problem, target, backend).kernel, problem
    usual = problem.ungathered()
    yield from ((kernel, usual) for kernel, _ in choices(usual, target, backend))


def _samples(
    problem: Problem, limit: int, target: Target, backend: str
) -> Iterator[tuple[Problem, Target]]:
    """The M at which the choice can change: both ends of each range of M that shares a ranking,
    and each M of the tuning table that can serve a call up to `limit`.

    A card with no name has no table, and so gives the heuristic's choice.
    """
    first = 1
    while first <= limit:
        last = min(heuristic.rounded_m(first), limit)
        yield from ((problem.with_m(m), target._replace(name="")) for m in {first, last})
        first = last + 1
    # No entry is of a gathered GEMM, and one without `allow_fp8` may serve a call with it.
    usual = problem.ungathered()
    for timed in dict.fromkeys((usual, usual._replace(allow_fp8=False))):
        for m in tuning.times_by_m(target.name, timed):
            if m <= 2 * limit:
                yield timed.with_m(m), target
                gathered = timed.with_m(m)._replace(a_picks=problem.a_picks)
                if problem.a_gathered and measured_gather(gathered, target, backend):
                    yield gathered, target


def _build(work: Work, target: Target) -> set[Kernel]:
    """Returns the kernels of each family whose compiler is missing, or too old."""
    failed: set[Kernel] = set()
    for kind in {type(kernel) for kernel, _ in work}:
        own = [job for job in work if type(job[0]) is kind]
        try:
            build_all(own, target)
        except UnsupportedError:
            failed |= {kernel for kernel, _ in own}
    return failed


def _check(kernels: set[Kernel], target: Target, device: torch.device) -> set[Kernel]:
    """Returns the kernels that fail. One child process checks all that have no verdict yet."""
    doubted = [kernel for kernel in kernels if verdicts.is_required(kernel, target)]
    new = [kernel for kernel in doubted if verdicts.look_up(kernel, target) is None]
    try:
        build_cases(new, target)
        results = verdicts.check_and_store(new, target, device)
        list(tqdm(results, "checking", len(new), leave=False, disable=None))
    except (CannotCheckError, UnsupportedError):
        return set()  # Loading tries again, and says why it could not.
    return {k for k in doubted if (verdict := verdicts.look_up(k, target)) and verdict.fault}
