"""Converts an MXFP4 matrix to NVFP4, whichever loader has read it.

Both formats have e2m1 codes. MXFP4 scales 32 of them by 2^(e - 127), where e is one byte. So each
scale is written twice, as an e4m3 power of two under a global scale.
"""

from collections.abc import Mapping, Sequence

import torch

from hybrid_fp4.core.formats import BLOCK, round_to_e2m1, unpack_e2m1
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, StoredMatrix

MX_BLOCK = 32
"""Values along K that share one scale."""
NAN_BYTE = 255

_BIAS = 127
# e4m3 holds every power of two from 2^-9 to 2^8.
_LARGEST_POWER, _SPAN = 8, 17
# Under a lower exponent the global scale would be subnormal, which a GPU may flush to zero.
_LOWEST_TOP = 1 + _LARGEST_POWER
_MAGNITUDE_BITS = 0x77


def matrices_in(
    parts: StoredMatrix, names: Mapping[str, str], shape: Sequence[int]
) -> list[StoredMatrix]:
    """Views the bytes of one matrix if `shape` is [rows, K], or of each in a stack [E, rows, K].

    `names` has the keys of `parts`, and says what an error calls each tensor.
    """
    *outer, k = shape
    if k % MX_BLOCK:
        raise ValueError(f"{names[CODES]} is MXFP4, so its K must be a multiple of 32, got {k}")
    codes, exponents = parts[CODES], parts[BLOCK_SCALES]
    if codes.dtype not in (torch.uint8, torch.int8):
        raise ValueError(f"{names[CODES]} must be uint8 or int8, got {codes.dtype}")
    if exponents.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        raise ValueError(f"{names[BLOCK_SCALES]} must be uint8 or e8m0, got {exponents.dtype}")
    in_blocks = [*outer, k // MX_BLOCK, MX_BLOCK // 2]
    wanted = {
        CODES: in_blocks if codes.ndim == len(in_blocks) else [*outer, k // 2],
        BLOCK_SCALES: in_blocks[:-1],
    }
    for part, tensor in parts.items():
        if list(tensor.shape) != wanted[part]:
            raise ValueError(f"{names[part]} must be {wanted[part]}, got {list(tensor.shape)}")
    codes = codes.view(torch.uint8).reshape(-1, outer[-1], k // 2)
    exponents = exponents.view(torch.uint8).reshape(-1, outer[-1], k // MX_BLOCK)
    # One expert may rightly be all zeros, but a whole layer is a broken download.
    if not exponents.any():
        raise ValueError(f"{names[BLOCK_SCALES]} is damaged: it holds only zeros")
    return [{CODES: a, BLOCK_SCALES: b} for a, b in zip(codes, exponents, strict=True)]


def as_nvfp4(parts: StoredMatrix, names: Mapping[str, str]) -> StoredMatrix:
    """Checks the bytes of a matrix, and returns it in ModelOpt's conventions.

    A block keeps its values if its exponent is within 17 of the largest in its row. Blocks of
    zeros do not count. The others are rounded, by at most 2^-18 of the row's largest magnitude.
    """
    codes, exponents = parts[CODES], parts[BLOCK_SCALES].int()
    blocks = codes.unflatten(-1, (-1, MX_BLOCK // 2))
    is_used = (blocks & _MAGNITUDE_BITS).amax(-1) != 0
    _refuse_damage(exponents, bool(is_used.any()), names)
    top = _top_exponents(exponents, is_used)
    drop = (top - exponents).masked_fill(~is_used, _SPAN)
    if (is_rounded := drop > _SPAN).any():
        shift = (_SPAN - drop[is_rounded]).clamp(min=1 - _BIAS)
        values = unpack_e2m1(blocks[is_rounded]) * _power_of_two(shift[:, None])
        blocks = blocks.clone()
        blocks[is_rounded] = round_to_e2m1(values.abs(), values.signbit())
    scales = _power_of_two(_LARGEST_POWER - drop.clamp(max=_SPAN)).to(torch.float8_e4m3fn)
    return {
        CODES: blocks.flatten(-2),
        BLOCK_SCALES: scales.view(torch.uint8).repeat_interleave(MX_BLOCK // BLOCK, -1),
        GLOBAL_SCALE: _power_of_two(top - _LARGEST_POWER - _BIAS),
    }


def _refuse_damage(exponents: torch.Tensor, has_values: bool, names: Mapping[str, str]) -> None:
    """A matrix of zeros has equal scales. Any other mix with zeros comes from a broken download."""
    most = exponents.amax()
    if most == NAN_BYTE:
        raise ValueError(f"{names[BLOCK_SCALES]} is missing or damaged: it holds a NaN")
    if has_values and not most:
        raise ValueError(f"{names[BLOCK_SCALES]} is damaged: it holds only zeros")
    # An engine pads a matrix with exponents of 0 or 1, so those may stand beside another.
    if not has_values and ((exponents > 1) & (exponents != most)).any():
        raise ValueError(f"{names[CODES]} is damaged: it holds only zeros")


def _top_exponents(exponents: torch.Tensor, is_used: torch.Tensor) -> torch.Tensor:
    """Returns the exponent that becomes the largest block scale: [], or else [rows, 1].

    One for the matrix is preferred where it loses nothing, since other engines read only that.
    """
    by_row = exponents.masked_fill(~is_used, 0).amax(-1, keepdim=True).clamp(min=_LOWEST_TOP)
    top = by_row.amax()
    return by_row if (is_used & (exponents < top - _SPAN)).any() else top


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Builds the fp32 number from its bits, since `exp2` need not be exact."""
    return ((exponent + _BIAS) << 23).view(torch.float32)
