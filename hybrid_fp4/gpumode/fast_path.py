"""Launches from addresses alone, when a call's tensors are laid out as an earlier call's were.

`gpumode` needs this, since the views that turn its tuples into operands cost several times as much
as the GEMM's own host time. A call's tensors are, for each group in turn, those of `FIELDS` that
it has. A call that is unusual in any way gets no shortcut, and goes through the public function.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.api.eager import stage
from hybrid_fp4.api.overlap import extent_of, ranges_are_apart
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core import private
from hybrid_fp4.core.launch_args import Template, Word
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import ALIGNMENT, Field, Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.wrappers import SURELY_REAL
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.dispatch.runners import runner_for

FIELDS = (
    Field.OUT,
    Field.A_DATA,
    Field.A_SCALES,
    Field.B_DATA,
    Field.B_SCALES,
    Field.B2_DATA,
    Field.B2_SCALES,
)


class Finished(NamedTuple):
    """A call that the slow path has made. Its global scales must live as long as the process."""

    problem: Problem
    groups: Sequence[Operands]
    firsts: Sequence[int]
    """For each group, where the tensors that it views begin among the call's."""


class _Shortcut(NamedTuple):
    problem: Problem
    device: torch.device
    words_from: Callable[[Sequence[int]], list[int]]
    """From the tensors' addresses."""
    extents: list[int]
    is_output: list[bool]
    last_addresses: list[int]
    """Those that last passed the checks. Most callers come back with the same buffers."""


_known: Memo[Hashable, _Shortcut | None] = Memo(capacity=1 << 16)


def run(
    slow_path: Callable[[Sequence[Any], str], Finished | None],
    tensors: Sequence[Any],
    outputs: Sequence[Any],
    backend: str,
) -> None:
    """`slow_path` checks the tensors, and calls the public GEMM on views of them."""
    # Wrappers are not looked for here, since no known key holds one.
    if not tensors or is_traced():
        slow_path(tensors, backend)
        return
    key = _key_of(slow_path, tensors)
    shortcut = _known.get(key)
    if shortcut and _launch(shortcut, tensors, outputs, backend):
        return
    call = slow_path(tensors, backend)
    if not call or not key or key in _known or is_traced(*tensors):
        return
    if _are_aligned([t.data_ptr() for t in tensors]):
        _known.store(key, _learn(call, tensors), len(tensors))


def _key_of(slow_path: Hashable, tensors: Sequence[Any]) -> Hashable:
    try:
        # The type of device is taken from one tensor only, since the number is quicker to compare.
        parts = [slow_path, tensors[0].device]
        for t in tensors:
            parts += type(t), t.is_neg(), t.shape, t.stride(), t.dtype, t.get_device()
    except (
        AttributeError,
        RuntimeError,
    ):  # The slow path raises a clear error for an argument that is not a strided tensor.
        return None
    return tuple(parts)


def _launch(
    shortcut: _Shortcut, tensors: Sequence[torch.Tensor], outputs: Sequence[Any], backend: str
) -> bool:
    """Checks what the key leaves out. Returns False, having done nothing, if anything is amiss."""
    problem, device, words_from, extents, is_output, last_addresses = shortcut
    try:
        addresses = [tensor.data_ptr() for tensor in tensors]
    except RuntimeError:  # A wrapper of `torch.func` has the plain type, and no storage.
        return False
    if addresses != last_addresses:
        if min(addresses) < SURELY_REAL and is_traced(*tensors):
            return False
        ranges = zip(addresses, extents, is_output, strict=True)
        if not (_are_aligned(addresses) and ranges_are_apart(ranges)):
            return False
        last_addresses[:] = addresses
    for out in outputs:
        if out.requires_grad:
            return False
    if outputs[0].is_cuda and device.index != private.current_device():
        return False
    start = getattr(runner_for(problem, device, resolve_backend(backend)), "start", None)
    if start is None:
        return False
    private.increment_version(outputs)
    start(words_from(addresses))
    return True


def _are_aligned(addresses: list[int]) -> bool:
    return not math.gcd(*addresses) % ALIGNMENT


def _learn(call: Finished, tensors: Sequence[torch.Tensor]) -> _Shortcut | None:
    """None if the kernels cannot work on tensors of this layout in place."""
    problem, groups = stage(call.problem, call.groups)
    extents, is_output = list(map(extent_of, tensors)), [False] * len(tensors)
    items: list[int | Word] = [0]
    for group, first in zip(groups, call.firsts, strict=True):
        words, is_output[first] = group.words(), True
        own: list[int | Word] = list(words)
        for index, field in enumerate(FIELDS if problem.dual else FIELDS[:-2], first):
            offset = words[field] - tensors[index].data_ptr()
            if not 0 <= offset < extents[index]:
                return None
            own[field] = Word(index, offset)
        items += own
    return _Shortcut(problem, groups[0].out.device, Template(items).fill, extents, is_output, [])
