"""Refuses outputs that share memory with an input, with each other or with themselves."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of


def check_no_overlap(
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[NVFP4Tensor | torch.Tensor | None],
    name_of: Callable[[int], str],
) -> None:
    """`name_of` counts the outputs first, then the inputs."""
    ranges = []
    low, high = 1 << 64, 0
    for argument, out in enumerate(outputs):
        if out.is_contiguous():
            extent = out.nbytes
        elif _repeats_elements(out):
            strides = list(out.stride())
            raise ValueError(f"{name_of(argument)} must not overlap itself, got strides {strides}")
        else:
            extent = extent_of(out)
        begin = out.data_ptr()
        ranges.append((begin, extent, True))
        # Comparisons are several times as fast as `min` and `max`.
        low, high = begin if begin < low else low, begin + extent if begin + extent > high else high
    for value in inputs:
        if value is not None:
            for tensor in tensors_of(value):
                begin = tensor.data_ptr()
                if begin < high and begin + (extent := extent_of(tensor)) > low:
                    ranges.append((begin, extent, False))
    if len(ranges) < 2 or ranges_are_apart(ranges):
        return
    tensors = [
        (argument, tensor)
        for argument, value in enumerate((*outputs, *inputs))
        for tensor in (() if value is None else tensors_of(value))
        if tensor.numel() and tensor.data_ptr()
    ]
    if clash := _first_clash(tensors, len(outputs)):
        output, other = map(name_of, clash)
        raise ValueError(f"{output} must not overlap {other} in memory")


def ranges_are_apart(ranges: Iterable[tuple[int, int, bool]]) -> bool:
    """Whether no output's range meets another. Each is an address, a size, and whether it is an
    output's. Tensors whose ranges do meet may still interleave without overlapping."""
    reach = output_reach = 0
    for begin, extent, written in sorted(ranges):
        if begin < (reach if written else output_reach):
            return False
        end = begin + extent
        if written:
            output_reach = end
        if end > reach:
            reach = end
    return True


def _first_clash(tensors: list[tuple[int, torch.Tensor]], outputs: int) -> tuple[int, int] | None:
    """Each tensor comes with its argument's number, and the outputs come first.

    Tensors whose address ranges meet are apart only if they are different columns of one matrix.
    """
    facts = [
        (tensor.data_ptr(), extent_of(tensor), _row_pitch(tensor), _row_bytes(tensor))
        for _, tensor in tensors
    ]
    begins, extents, pitches, widths = np.array(facts, dtype=np.int64).reshape(-1, 4).T
    for place, (argument, _) in enumerate(tensors):
        if argument >= outputs:
            break
        (begin, extent, pitch, width), later = facts[place], slice(place + 1, None)
        clashes = (begins[later] < begin + extent) & (begin < begins[later] + extents[later])
        if pitch:
            column = (begins[later] - begin) % pitch
            beside = (column >= width) & (column + widths[later] <= pitch)
            clashes &= ~(beside & (pitches[later] == pitch))
        if clashes.any():
            return argument, tensors[place + 1 + int(clashes.argmax())][0]
    return None


def _row_bytes(tensor: torch.Tensor) -> int:
    return (tensor.shape[-1] if tensor.ndim else 1) * tensor.itemsize


def extent_of(tensor: torch.Tensor) -> int:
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


def _row_pitch(tensor: torch.Tensor) -> int:
    """The bytes from one contiguous row to the next, or 0 if the tensor has no such rows."""
    *outer, inner = tensor.stride() or (0,)
    if inner != 1 or not outer or not outer[-1] or any(step % outer[-1] for step in outer):
        return 0
    return outer[-1] * tensor.itemsize
