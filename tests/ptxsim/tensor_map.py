"""Tiled tensor maps: the driver's rules for them, and the bytes that a box covers.

The 128 bytes of a real map are opaque, so the interpreter has an encoding of its own.
"""

import functools
import math
import struct
from typing import NamedTuple

import numpy as np

from tests.ptxsim.faults import Rule, require

MAP_BYTES = 128
_MAGIC = b"tiledmap"
_LAYOUT = struct.Struct("<8sQBBB5Q4Q5H27x")


class TiledMap(NamedTuple):
    """Dimension 0 comes first and counts elements. `strides` are bytes, from dimension 1 on."""

    base: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0
    element_bits: int = 8

    @property
    def box_bytes(self):
        return math.prod(self.box) * self.element_bits // 8

    def encode(self):
        rank = len(self.dims)
        row_bits = self.box[0] * self.element_bits
        rules = {
            "the rank is 1 to 5": 1 <= rank <= 5 and len(self.box) == len(self.strides) + 1 == rank,
            "the base is 16-byte aligned": self.base % 16 == 0,
            "dimensions are 1 to 2^32": all(1 <= size <= 2**32 for size in self.dims),
            "strides are multiples of 16 below 2^40": all(
                stride % 16 == 0 and 0 <= stride < 2**40 for stride in self.strides
            ),
            "box sides are 1 to 256": all(1 <= side <= 256 for side in self.box),
            "a box row is a multiple of 16 bytes": row_bits % 128 == 0,
            "the swizzle is 0, 32, 64 or 128": self.swizzle in (0, 32, 64, 128),
            "a box row fits its swizzle": not self.swizzle or row_bits <= 8 * self.swizzle,
        }
        for rule, holds in rules.items():
            require(holds, Rule.TENSOR_MAP, f"expected that {rule}, got {self}")
        require(self.swizzle in (0, row_bits // 8), Rule.UNKNOWN, "a row narrower than its swizzle")
        padding = (0,) * (5 - rank)
        sizes = (*self.dims, *padding, *self.strides, *padding, *self.box, *padding)
        return _LAYOUT.pack(_MAGIC, self.base, rank, self.swizzle, self.element_bits, *sizes)

    def cover(self, corner):
        """For each byte of the box at `corner`, its address and whether the tensor has it."""
        require(len(corner) == len(self.dims), Rule.ILLEGAL, "the copy's rank is not the map's")
        first, row, extent = (
            n * self.element_bits // 8 for n in (corner[0], self.box[0], self.dims[0])
        )
        require(first % 16 == 0, Rule.ALIGNMENT, f"a box that starts at byte {first} of a row")
        index = first + np.arange(row)
        addresses, inside = self.base + index, (index >= 0) & (index < extent)
        for start, side, size, stride in zip(
            corner[1:], self.box[1:], self.dims[1:], self.strides, strict=True
        ):
            index = (start + np.arange(side))[:, None]
            addresses = (addresses + index * stride).ravel()
            inside = (inside & ((index >= 0) & (index < size))).ravel()
        return addresses, inside


@functools.lru_cache(maxsize=1024)
def decode_map(encoded):
    magic, base, rank, swizzle, element_bits, *sizes = _LAYOUT.unpack(encoded)
    require(magic == _MAGIC, Rule.TENSOR_MAP, "these bytes are no tensor map")
    dims, strides, box = sizes[:rank], sizes[5 : 4 + rank], sizes[9 : 9 + rank]
    return TiledMap(base, tuple(dims), tuple(strides), tuple(box), swizzle, element_bits)
