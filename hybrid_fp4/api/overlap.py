"""Refuses outputs that share memory with an input, with each other or with themselves."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from hybrid_fp4.core.tensor import NVFP4Tensor


class _Span(NamedTuple):
    begin: int
    end: int
    name: str
    is_output: bool
    tensor: torch.Tensor


def check_no_overlap(
    outputs: dict[str, torch.Tensor], inputs: dict[str, NVFP4Tensor | torch.Tensor | None]
) -> None:
    spans: list[_Span] = []
    for name, out in outputs.items():
        if not out.is_contiguous() and _repeats_elements(out):
            raise ValueError(f"{name} must not overlap itself, got strides {list(out.stride())}")
        _add_spans(spans, name, True, (out,))
    for name, value in inputs.items():
        if isinstance(value, NVFP4Tensor):
            _add_spans(spans, name, False, (value.data, value.scales, value.global_scale))
        elif value is not None:
            _add_spans(spans, name, False, (value,))

    spans.sort(key=lambda span: span.begin)
    for index, first in enumerate(spans):
        later = index + 1
        while later < len(spans) and spans[later].begin < first.end:
            second = spans[later]
            if (first.is_output or second.is_output) and not _side_by_side(first, second):
                output, other = (first, second) if first.is_output else (second, first)
                raise ValueError(f"{output.name} must not overlap {other.name} in memory")
            later += 1


def _add_spans(
    spans: list[_Span], name: str, is_output: bool, tensors: Iterable[torch.Tensor]
) -> None:
    for tensor in tensors:
        size, begin = tensor.nbytes, tensor.data_ptr()
        if size and begin:
            if not tensor.is_contiguous():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                size = (1 + sum((count - 1) * step for count, step in steps)) * tensor.itemsize
            spans.append(_Span(begin, begin + size, name, is_output, tensor))


def _repeats_elements(tensor: torch.Tensor) -> bool:
    reach = 1
    for step, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and step < reach:
            return True
        reach += (count - 1) * step
    return False


def _side_by_side(first: _Span, second: _Span) -> bool:
    """Whether the two are different columns of one buffer's rows."""
    pitch = _row_pitch(first.tensor)
    if not pitch or pitch != _row_pitch(second.tensor):
        return False
    gap = (second.begin - first.begin) % pitch
    first_width, second_width = (s.tensor.shape[-1] * s.tensor.itemsize for s in (first, second))
    return first_width <= gap <= pitch - second_width


def _row_pitch(tensor: torch.Tensor) -> int:
    *outer, inner = tensor.stride() or (0,)
    if inner != 1 or not outer or not outer[-1] or any(step % outer[-1] for step in outer):
        return 0
    return outer[-1] * tensor.itemsize
