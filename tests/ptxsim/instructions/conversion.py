"""`cvt` between number types, and `cvta` and `mapa` between address spaces."""

import numpy as np

from tests.ptxsim.decoding import RANK_SHIFT, dtype_of, instruction, is_float
from tests.ptxsim.instructions.floating import flush
from tests.ptxsim.memory import PARAMETER_WINDOW, SHARED_WINDOW
from tests.ptxsim.number_formats import narrow, widen

_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ELEMENT_BITS = {"f16": 16, "bf16": 16, "e4m3": 8, "e2m1": 4}


@instruction("cvt")
def convert(op):
    to, source = op.types
    dtype = dtype_of(to)
    if not is_float(to) and not is_float(source):
        return op.compute(lambda value: value.astype(dtype), to, source)
    if to.endswith("x2"):
        return _convert_pair(op, to, source)
    op.ignore("rn")
    rounding = _TO_INTEGER.get(op.take(*_TO_INTEGER))
    flushes, saturates = op.take("ftz"), op.take("sat")

    def convert_value(value):
        if source in _ELEMENT_BITS:
            value = widen(value, source)
        if flushes:
            value = flush(value)
        if rounding:
            value = rounding(value)
        if not is_float(to):
            limits = np.iinfo(dtype)
            value = np.clip(np.nan_to_num(value.astype(np.float64)), limits.min, limits.max)
        elif saturates:
            value = np.fmin(np.fmax(value, 0), 1)
        return narrow(value, to) if to in _ELEMENT_BITS else value.astype(dtype)

    return op.compute(convert_value, to, source)


def _convert_pair(op, to, source):
    op.need("rn")
    element, dtype = to.removesuffix("x2"), dtype_of(to)
    if _ELEMENT_BITS[element] < 16:
        op.need("satfinite")

    def pack(high, low):
        return narrow(high, element).astype(dtype) << _ELEMENT_BITS[element] | narrow(low, element)

    def repack(pair):
        kind = source.removesuffix("x2")
        bits = _ELEMENT_BITS[kind]
        halves = (half.astype(np.uint16) for half in (pair >> bits, pair & (2**bits - 1)))
        return pack(*(widen(half, kind) for half in halves))

    return op.compute(pack if source == "f32" else repack, to, source)


@instruction("cvta")
def convert_address(op):
    windows = {"global": 0, "param": PARAMETER_WINDOW}
    space = op.need(*windows, "shared", "shared::cta", "shared::cluster")
    window = windows.get(space, SHARED_WINDOW)
    offset = np.uint64((-window if op.take("to") else window) % 2**64)
    return op.compute(lambda address: address + offset, "u64")


@instruction("mapa")
def map_to_rank(op):
    (kind,) = op.types
    op.take("shared::cluster")
    rank_field = dtype_of(kind).type(0xFF << RANK_SHIFT)
    return op.compute(lambda at, rank: at & ~rank_field | rank << RANK_SHIFT, kind, kind, "u32")
