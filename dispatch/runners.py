"""From a problem to a loaded kernel, memoized."""

import functools
import warnings

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.kernel import Runner
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import target_of
from hybrid_fp4.dispatch.plan import choices


@functools.lru_cache(maxsize=8192)
def runner_for(problem: Problem, device: torch.device, backend: str) -> Runner:
    """`device` must be current. Only `auto` goes on past a back end that is not installed."""
    target = target_of(device)
    for kernel, _ in choices(problem, target, backend):
        try:
            return kernel.load(problem, target, device)
        except UnsupportedError as error:
            if backend != "auto":
                raise
            _warn_once(f"{error}. hybrid_fp4 goes on with a slower back end.")
    raise AssertionError("the reference runs everything")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)
