"""The narrow float formats, to and from float32."""

import numpy as np


def _table(exponent_bits, mantissa_bits):
    codes = np.arange(2 ** (exponent_bits + mantissa_bits))
    exponent, mantissa = np.divmod(codes, 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (
        np.maximum(exponent, 1) - bias
    )
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


E2M1 = _table(2, 1)
E4M3 = _table(4, 3)
E4M3[[0x7F, 0xFF]] = np.nan
# A scale with its top bit set has no documented result, so it counts as NaN.
UE4M3 = np.where(np.arange(256) < 0x80, E4M3, np.float32(np.nan))
E2M1_PAIRS = np.stack([E2M1[np.arange(256) & 15], E2M1[np.arange(256) >> 4]], axis=1)


def bits_of(kind):
    return np.uint8 if kind == "e4m3" else np.uint16


def widen(bits, kind):
    if kind == "f16":
        return bits.view(np.float16).astype(np.float32)
    if kind == "bf16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return {"e4m3": E4M3, "e2m1": E2M1}[kind][bits]


def narrow(values, kind):
    """Rounds to the nearest, ties to even. The two smallest formats saturate."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    if kind == "bf16":
        bits = values.astype(np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)
    magnitudes, sign = (E4M3[:0x7F], 0x80) if kind == "e4m3" else (E2M1[:8], 8)
    midpoints = (magnitudes[1:] + magnitudes[:-1]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(down % 2, up, down) | np.signbit(values) * sign
    return np.where(np.isnan(values), sign - 1, codes).astype(np.uint8)


def dot(left, right):
    """`left @ right` in fp32. BLAS orders a sum by its place in the matrix, so it gets float64."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(np.float32)
