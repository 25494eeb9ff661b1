"""Sets of lanes. A register is an array of 32 values, which a write replaces with a new array."""

import functools

import numpy as np

WARP_SIZE = 32
LANE = np.arange(WARP_SIZE)


class Lanes:
    __slots__ = ("bits", "first", "index", "mask")

    def __init__(self, bits):
        self.bits = bits
        self.mask = (bits >> LANE & 1).astype(bool)
        self.index = np.flatnonzero(self.mask)
        self.first = (bits & -bits).bit_length() - 1


lanes_of = functools.cache(Lanes)
ALL = lanes_of(2**WARP_SIZE - 1)


def bits_of(predicate):
    return _pack(predicate.tobytes())


@functools.cache
def _pack(flags):
    return sum(flag << lane for lane, flag in enumerate(flags))
