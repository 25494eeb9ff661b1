"""Turns a `Struct` and a call's words into the bytes of a kernel parameter."""

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.words import Template, Word
from hybrid_fp4.ptx_kernels.runtime.launch import Argument, Struct, TensorMap

TENSOR_MAP_BYTES = 128

MapEncoder = Callable[[int], bytes]
"""The 128 bytes of one tensor map, given its base address."""


def size_of(argument: Argument) -> int:
    return _lay_out(argument).size


class Packer:
    """Works out the layout once, so that a call costs one `struct.pack`."""

    def __init__(self, params: Struct, encoder_for: Callable[[TensorMap], MapEncoder]) -> None:
        layout = _lay_out(params)
        self._pack = struct.Struct("<" + layout.format).pack
        self._fill = Template(
            [leaf.base if isinstance(leaf, TensorMap) else leaf for leaf in layout.leaves]
        ).fill
        self._maps = [
            (place, encoder_for(leaf))
            for place, leaf in enumerate(layout.leaves)
            if isinstance(leaf, TensorMap)
        ]

    def __call__(self, words: Sequence[int]) -> bytes:
        values = self._fill(words)
        for place, encode in self._maps:
            values[place] = encode(values[place])
        return self._pack(*values)


class _Layout(NamedTuple):
    format: str
    """For `struct`, with all padding spelled out."""
    size: int
    alignment: int
    leaves: list[int | Word | TensorMap]


def _lay_out(argument: Argument) -> _Layout:
    if isinstance(argument, Word):
        return _Layout("q", 8, 8, [argument])
    if isinstance(argument, TensorMap):
        return _Layout(f"{TENSOR_MAP_BYTES}s", TENSOR_MAP_BYTES, 64, [argument])
    if isinstance(argument, int):
        return _Layout("i", 4, 4, [argument])
    formats, end, alignment, leaves = [], 0, 1, []
    for field in map(_lay_out, argument.fields):
        if gap := -end % field.alignment:
            formats.append(f"{gap}x")
        formats.append(field.format)
        end += gap + field.size
        alignment = max(alignment, field.alignment)
        leaves += field.leaves
    size = round_up(max(end, argument.size), alignment)
    return _Layout("".join(formats) + f"{size - end}x", size, alignment, leaves)
