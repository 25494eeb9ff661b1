"""Turns a `Struct` and a call's words into the bytes of a kernel parameter."""

import struct
from collections.abc import Callable, Sequence

from hybrid_fp4.core.arithmetic import round_up
from hybrid_fp4.core.words import Word
from hybrid_fp4.ptx_kernels.runtime.launch import Argument, Struct, TensorMap

TENSOR_MAP_BYTES = 128

MapEncoder = Callable[[int], bytes]
"""The 128 bytes of one tensor map, given its base address."""


def alignment_of(argument: Argument) -> int:
    if isinstance(argument, Struct):
        return max(map(alignment_of, argument.fields), default=1)
    return 64 if isinstance(argument, TensorMap) else size_of(argument)


def size_of(argument: Argument) -> int:
    if isinstance(argument, Struct):
        end = 0
        for field in argument.fields:
            end = round_up(end, alignment_of(field)) + size_of(field)
        return round_up(max(end, argument.size), alignment_of(argument))
    if isinstance(argument, TensorMap):
        return TENSOR_MAP_BYTES
    return 8 if isinstance(argument, Word) else 4


class Packer:
    """Works out the layout once, so that a call costs one `struct.pack`."""

    def __init__(self, params: Struct, encoder_for: Callable[[TensorMap], MapEncoder]) -> None:
        self._constants: list[int | bytes] = []
        self._words: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, int, int, MapEncoder]] = []
        layout, end = ["<"], 0
        for position, (offset, leaf) in enumerate(_leaves(params, 0)):
            self._constants.append(leaf if isinstance(leaf, int) else 0)
            if isinstance(leaf, Word):
                self._words.append((position, leaf.index, leaf.offset))
            elif isinstance(leaf, TensorMap):
                self._maps.append((position, leaf.base.index, leaf.base.offset, encoder_for(leaf)))
            size = size_of(leaf)
            layout.append(f"{offset - end}x" + {4: "i", 8: "q"}.get(size, f"{size}s"))
            end = offset + size
        self._pack = struct.Struct("".join(layout) + f"{size_of(params) - end}x").pack

    def __call__(self, words: Sequence[int]) -> bytes:
        values = self._constants.copy()
        for position, index, offset in self._words:
            values[position] = words[index] + offset
        for position, index, offset, encode in self._maps:
            values[position] = encode(words[index] + offset)
        return self._pack(*values)


def _leaves(argument: Argument, offset: int) -> list[tuple[int, int | Word | TensorMap]]:
    if not isinstance(argument, Struct):
        return [(offset, argument)]
    leaves = []
    for field in argument.fields:
        offset = round_up(offset, alignment_of(field))
        leaves += _leaves(field, offset)
        offset += size_of(field)
    return leaves
