"""Turns a `Struct` and a call's words into the bytes of a kernel parameter."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from hybrid_fp4.core.launch_args import Word
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, TensorMap, Words, layout_of, leaves_of

MapEncoder = Callable[[TensorMap, int], bytes]
"""The 128 bytes of a tensor map, given its base address."""


class Packer:
    """Works out the layout once, so that a call costs one `struct.pack`."""

    def __init__(self, params: Struct, encode: MapEncoder) -> None:
        self._pack = struct.Struct("<" + layout_of(params).format).pack
        self._encode = encode
        # One item for each value to pack. A call keeps the constants, and replaces the others.
        self._values: list[Any] = []
        self._words: dict[int, Word] = {}
        self._runs: dict[int, Words] = {}
        self._maps: dict[int, TensorMap] = {}
        values = self._values
        for leaf in leaves_of(params):
            if type(leaf) is Word:
                self._words[len(values)] = leaf
            elif type(leaf) is TensorMap:
                self._maps[len(values)] = leaf
            elif type(leaf) is Words:
                self._runs[len(values)] = leaf
                values += leaf.names
                continue
            values.append(leaf)

    def __call__(self, words: Sequence[int]) -> bytes:
        values, encode = self._values.copy(), self._encode
        for place, word in self._words.items():
            values[place] = words[word.position] + word.offset
        for place, run in self._runs.items():
            first, count = run.first, len(run.names)
            values[place : place + count] = words[first : first + count]
        for place, tensor_map in self._maps.items():
            base = tensor_map.base
            values[place] = encode(tensor_map, words[base.position] + base.offset)
        return self._pack(*values)
