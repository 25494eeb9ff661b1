"""The 64-bit descriptors through which tensor cores read shared memory."""

import functools
from typing import NamedTuple

import numpy as np

from tests.ptxsim.faults import Rule, require
from tests.ptxsim.memory import swizzled


def field(word, first, last):
    return word >> first & (2 ** (last - first + 1) - 1)


class MatrixDescriptor(NamedTuple):
    """A decoded descriptor. Every field counts bytes."""

    start: int
    leading: int
    stride: int
    swizzle: int

    def k_major(self, rows, row_bytes):
        """The [rows, row_bytes] shared-memory offsets of an operand whose rows run along K."""
        return _k_major(self, rows, row_bytes)

    def check_alignment(self, row_bytes):
        """Checks that a swizzled tile starts on its boundary.

        The swizzle depends only on the address, so a misplaced tile would not give wrong numbers.
        """
        period = 8 * self.swizzle
        aligned = self.start % period + row_bytes <= self.swizzle and self.stride % period == 0
        require(aligned, Rule.ALIGNMENT, f"a swizzled tile off its boundary: {self}")


@functools.lru_cache(maxsize=512)
def _k_major(descriptor, rows, row_bytes):
    start, leading, stride, swizzle = descriptor
    row, byte = np.arange(rows)[:, None], np.arange(row_bytes)
    if not swizzle:
        return start + row // 8 * stride + row % 8 * 16 + byte // 16 * leading + byte % 16
    descriptor.check_alignment(row_bytes)
    return swizzled(start + row // 8 * stride + row % 8 * swizzle + byte, swizzle)


def _with_swizzle(word, swizzle):
    # A base offset shifts the swizzle's pattern. Triton also sets one where there is no swizzle.
    require(not (swizzle and field(word, 49, 51)), Rule.UNKNOWN, "a descriptor with a base offset")
    start, leading, stride = (16 * field(word, first, first + 13) for first in (0, 16, 32))
    return MatrixDescriptor(start, leading, stride, swizzle)


def tcgen05_descriptor(word):
    swizzle = {0: 0, 2: 128, 4: 64, 6: 32}.get(field(word, 61, 63))
    fixed = field(word, 46, 48), field(word, 52, 60), field(word, 14, 15), field(word, 30, 31)
    legal = swizzle is not None and fixed == (1, 0, 0, 0)
    require(legal, Rule.ILLEGAL, f"the shared-memory descriptor {word:#x}")
    return _with_swizzle(word, swizzle)


def wgmma_descriptor(word):
    return _with_swizzle(word, (0, 128, 64, 32)[field(word, 62, 63)])
