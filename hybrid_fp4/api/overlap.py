"""Refuses outputs that share memory with an input, with each other or with themselves."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of


class _Span(NamedTuple):
    begin: int
    end: int
    argument: int
    tensor: torch.Tensor


def check_no_overlap(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[NVFP4Tensor | torch.Tensor | None],
    name_of: Callable[[int], str],
) -> None:
    """`name_of` counts the outputs first, then the inputs."""
    spans = []
    low, high = 1 << 64, 0
    for argument, out in enumerate(outputs):
        if not out.is_contiguous() and _repeats_elements(out):
            strides = list(out.stride())
            raise ValueError(f"{name_of(argument)} must not overlap itself, got strides {strides}")
        begin = out.data_ptr()
        end = begin + _extent(out)
        spans.append((begin, end, argument, out))
        low, high = begin if begin < low else low, end if end > high else high
    for argument, value in enumerate(inputs, len(outputs)):
        if value is not None:
            for tensor in tensors_of(value):
                begin = tensor.data_ptr()
                if begin < high and (end := begin + _extent(tensor)) > low:
                    spans.append((begin, end, argument, tensor))
    if len(spans) > 1 and (clash := _first_clash(list(map(_Span._make, spans)), len(outputs))):
        output, other = map(name_of, sorted(span.argument for span in clash))
        raise ValueError(f"{output} must not overlap {other} in memory")


def _first_clash(spans: list[_Span], outputs: int) -> tuple[_Span, _Span] | None:
    """A sweep by address. Inputs may overlap each other, so those pairs are never visited."""
    open_outputs: list[_Span] = []
    open_inputs: list[_Span] = []
    for span in sorted(spans, key=lambda span: span.begin):
        if span.begin in (0, span.end):
            continue
        is_output = span.argument < outputs
        for others in (open_outputs, open_inputs)[: 1 + is_output]:
            others[:] = [other for other in others if other.end > span.begin]
            for other in others:
                if not _side_by_side(other, span):
                    return other, span
        (open_outputs if is_output else open_inputs).append(span)
    return None


def _extent(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((count - 1) * step for count, step in steps)) * tensor.itemsize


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
