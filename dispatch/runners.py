"""From a problem to a loaded kernel, memoized."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Named, Runner
from hybrid_fp4.core.locks import KeyedLocks
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.reference import gemm as reference
from hybrid_fp4.core.target import MAX_CLUSTER, OLDEST_CAPABILITY, Target, missing_gpu, target_of
from hybrid_fp4.dispatch import moe, nvfp4_output, registry, verdicts
from hybrid_fp4.dispatch.clusters import ClusterFallback
from hybrid_fp4.dispatch.notices import warn_of_slower_kernel, warn_once
from hybrid_fp4.dispatch.plan import choices
from hybrid_fp4.dispatch.self_check import CannotCheckError
from hybrid_fp4.ptx_kernels.base import load_described
from hybrid_fp4.ptx_kernels.moe_gemv.operands import Routing

_CAPTURING = "graph capture is under way; call hybrid_fp4.warmup before it"

_loaded: Memo[tuple[Problem, torch.device, str], Runner] = Memo(capacity=16384)
_loading, _checking = KeyedLocks(), KeyedLocks()
_noted: ContextVar[list[tuple[Problem, torch.device]] | None] = ContextVar("noted", default=None)
_uncheckable: dict[tuple[str, Target], str] = {}


def runner_for(problem: Problem, device: torch.device, backend: str) -> Runner:
    """`device` must be current. Unlike the kernels, this takes zero dimensions."""
    if (noted := _noted.get()) is not None:
        noted.append((problem, device))
        return nvfp4_output.followed_by_quantizer(_skip) if problem.quantizes_out else _skip
    key = problem, device, backend
    return _loaded.get(key) or _load_once(key)


def _skip(groups: Sequence[Operands]) -> None:
    pass


def moe_gemv_for(
    problem: MoeProblem, routing: Routing, device: torch.device, backend: str
) -> Callable[[list[int]], None] | None:
    """It takes `MoeOperands.words()`. With None, the layer must run as GEMMs."""
    kernel, target = registry.MOE_GEMV, target_of(device)
    if _noted.get() is not None:
        return None
    try:
        if backend == "auto" and verdicts.is_required(kernel, target):
            with _checking[kernel.name, target]:
                if doubt := _doubt_about(kernel, target, device):
                    raise UnsupportedError(f"{kernel.name} could not be checked: {doubt}")
        return load_described(kernel.program, device, problem, routing)
    except UnsupportedError as error:
        if backend != "auto":
            raise
        warn_of_slower_kernel(kernel.name, str(error))
        return None


@contextlib.contextmanager
def noting_problems() -> Iterator[list[tuple[Problem, torch.device]]]:
    """Within it, this thread's GEMMs are listed instead of run, and leave `out` unwritten."""
    noted: list[tuple[Problem, torch.device]] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def forget() -> None:
    """Makes the next call of each problem choose again."""
    _loaded.clear()
    moe.should_gather.cache_clear()
    moe.should_run_gemvs.cache_clear()


def _load_once(key: tuple[Problem, torch.device, str]) -> Runner:
    with _loading[key]:
        if runner := _loaded.get(key):
            return runner
        runner, is_final = _load(*key)
        return _loaded.store(key, runner, len(key[0].shapes)) if is_final else runner


def _load(
    problem: Problem, device: torch.device, backend: str, max_cluster: int = MAX_CLUSTER
) -> tuple[Runner, bool]:
    """The runner, and whether it may be kept: not if graph capture has put off a self-check.

    Only `auto` goes on past a back end that is not installed, or a kernel that is not trusted.
    """
    if not problem.count or not all(map(all, problem.shapes)):
        return functools.partial(_run_with_empty_groups, problem, device, backend), True
    target, is_final = target_of(device), True
    if backend == "auto" and device.type == "cuda" and target.capability < OLDEST_CAPABILITY:
        warn_of_slower_kernel("gpu", missing_gpu(target))
    limited = target._replace(max_cluster=max_cluster)
    for kernel, _ in choices(problem.unquantized(), limited, backend):
        try:
            if backend == "auto" and verdicts.is_required(kernel, target):
                with _checking[kernel.name, target]:
                    doubt = _doubt_about(kernel, target, device)
                is_final &= doubt != _CAPTURING
                if doubt and kernel.backend == "ptx":
                    raise UnsupportedError(f"{kernel.name} could not be checked: {doubt}")
                if doubt:
                    # Only the reference lies behind Triton, and it is far too slow to serve.
                    runner = nvfp4_output.load(kernel, problem, target, device)
                    warn_once("unchecked", f"runs {kernel.name} with no self-check: {doubt}")
                    return runner, is_final
            runner = nvfp4_output.load(kernel, problem, target, device)
            if kernel.cluster > 1:
                smaller = functools.partial(_load_smaller, problem, device, backend, kernel.cluster)
                runner = ClusterFallback(runner, smaller)
            return runner, is_final
        except UnsupportedError as error:
            if backend == "auto":
                warn_of_slower_kernel(kernel.backend if is_final else "capture", str(error))
            if backend != "auto" or problem.a_gathered:
                raise
    raise AssertionError("the reference runs everything")


def _load_smaller(problem: Problem, device: torch.device, backend: str, cluster: int) -> Runner:
    return _load(problem, device, backend, cluster - 1)[0]


def _run_with_empty_groups(
    problem: Problem, device: torch.device, backend: str, groups: Sequence[Operands]
) -> None:
    """An empty sum is zero, so such a group needs no kernel."""
    full = [index for index, shape in enumerate(problem.shapes) if problem.count and all(shape)]
    if full:
        shapes = tuple(problem.shapes[index] for index in full)
        run = runner_for(problem._replace(shapes=shapes), device, backend)
        run([groups[index] for index in full])
    for group, (_, _, k) in zip(groups, problem.shapes, strict=True):
        if (not k or not problem.count) and group.out.numel():
            if group.bias is None:
                group.out.zero_()
            else:
                reference.compute(problem.epilogue, [group])


def _doubt_about(kernel: Named, target: Target, device: torch.device) -> str | None:
    """Why the kernel cannot be checked, or None if it has passed. Raises if it has failed."""
    verdict = verdicts.look_up(kernel, target)
    if verdict is None:
        if earlier := _uncheckable.get((kernel.backend, target)):
            return earlier
        if torch.cuda.is_current_stream_capturing():
            return _CAPTURING
        try:
            (verdict,) = verdicts.check_and_store([kernel], target, device)
        except CannotCheckError as error:
            return _uncheckable.setdefault((kernel.backend, target), str(error) or repr(error))
    if verdict.fault:
        raise UnsupportedError(
            f"{kernel.name} failed its self-check on {target.name}: {verdict.fault}; "
            "please send us the file that `hybrid-fp4 report` writes"
        )
    return None
