"""Writes the operands as plain matrices of the MMA's type.

In 16 bits that is exact: NVFP4 values come out as value * block scale / GAIN. In FP8 each row is
first divided by a power of two, as `core/fp8.py` defines, and that power is written too.

A slice is [matrix, row, K], with its rows in the order of the tiles' weight rows.
"""

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.e2m1 import GAIN, dequantize_words, mma_type, scale_as_fp16
from hybrid_fp4.triton_kernels.epilogue import float_type
from hybrid_fp4.triton_kernels.tiles import Tile, scale_words, tile_weights

ROWS = tl.constexpr(16)
"""The weight rows that one program takes. In a dual GEMM, those are 8 gate rows and 8 up rows."""
WEIGHT_BLOCK_K = tl.constexpr(512)

_TOKEN_BLOCK_K = tl.constexpr(4096)
_SCANNED_WORDS = tl.constexpr(64)


@triton.constexpr_function
def operand_type(a_format: str, in_fp8: bool) -> tl.dtype:
    return tl.float8e4nv if in_fp8 else mma_type(a_format)


@triton.jit
def find_weight_scales(call: tl.tuple, spec: tl.constexpr) -> None:
    """Stores the power of two that puts each row's largest block scale in [32, 64)."""
    _, scales, is_unused = _weight_rows(call, tl.program_id(0), spec)
    if is_unused:
        return
    blocks = arguments.size(call, "k", spec) // 16
    largest = tl.zeros((ROWS, _SCANNED_WORDS), tl.int32)
    for first in range(0, tl.cdiv(blocks, 4), _SCANNED_WORDS):
        words = first + tl.arange(0, _SCANNED_WORDS)[None, :]
        four_scales = tl.load(scales[:, None] + words * 128, words * 4 < blocks, other=0)
        for byte in tl.static_range(4):
            # Scales past K are padding, and may be NaN.
            magnitude = tl.where(words * 4 + byte < blocks, four_scales >> byte * 8 & 0x7F, 0)
            largest = tl.maximum(largest, magnitude)
    bits = (scale_as_fp16(tl.max(largest, 1)).to(tl.float32) * 256.0).to(tl.int32, bitcast=True)
    exponent = tl.minimum(tl.maximum(_exponent(bits), -9), 8) - 5
    out = arguments.pointer(call, "weight_scales", tl.float32, spec)
    tl.store(out + tl.program_id(0) * ROWS + tl.arange(0, ROWS), _power_of_two(exponent))


@triton.jit
def convert_weights(call: tl.tuple, spec: tl.constexpr) -> None:
    k = arguments.size(call, "k", spec, 16)
    steps = tl.cdiv(k, WEIGHT_BLOCK_K)
    row_block, first = tl.program_id(0) // steps, tl.program_id(0) % steps * WEIGHT_BLOCK_K
    codes, scales, is_unused = _weight_rows(call, row_block, spec)
    if is_unused:
        return
    values = load_nvfp4(codes, scales, first, k, WEIGHT_BLOCK_K, spec)
    rows = row_block * ROWS + tl.arange(0, ROWS)
    if spec.in_fp8:
        powers = tl.load(arguments.pointer(call, "weight_scales", tl.float32, spec) + rows)
        inverses = _power_of_two(-_exponent(powers.to(tl.int32, bitcast=True)))
        values = values.to(tl.float32) * (inverses * GAIN)[:, None]
    _store(call, "weights", rows, first, k, values, spec)


@triton.jit
def convert_tokens(call: tl.tuple, spec: tl.constexpr) -> None:
    """Each program converts one token. In FP8, its largest magnitude is scaled into [128, 256)."""
    k = arguments.size(call, "k", spec, 16)
    row = tl.program_id(0) + tl.arange(0, 1)
    if spec.in_fp8:
        # Compared as integers, a NaN is larger than any number.
        largest = tl.zeros((1, _TOKEN_BLOCK_K), tl.int32)
        for first in range(0, k, _TOKEN_BLOCK_K):
            bits = _load_token_fp32(call, row, first, k, spec).to(tl.int32, bitcast=True)
            largest = tl.maximum(largest, bits & 0x7FFFFFFF)
        amax = tl.max(largest, 1)
        exponent = tl.maximum(_exponent(amax) - 7, -126)
        # e4m3 has no infinity, so the scale carries it into the token's results, as a NaN.
        power = tl.where(amax < 0x7F800000, _power_of_two(exponent), float("nan"))
        tl.store(arguments.pointer(call, "token_scales", tl.float32, spec) + row, power)
        for first in range(0, k, _TOKEN_BLOCK_K):
            values = _load_token_fp32(call, row, first, k, spec) * _power_of_two(-exponent)[:, None]
            _store(call, "expanded", row, first, k, values, spec)
    else:
        for first in range(0, k, _TOKEN_BLOCK_K):
            _store(call, "expanded", row, first, k, _load_token(call, row, first, k, spec), spec)


@triton.jit
def _weight_rows(call: tl.tuple, row_block: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Locates one block of ROWS rows of the slice.

    Returns pointers to their codes and to their scales, and whether they can be skipped because
    their expert has no tokens.
    """
    per_matrix = arguments.size(call, "slice_columns", spec) // spec.block_n
    first_column = arguments.size(call, "slice_start", spec) + row_block % per_matrix * spec.block_n
    matrix = row_block // per_matrix
    codes, scales = tile_weights(call, Tile(0, matrix, first_column, 0, 0, True), spec)
    is_unused = False
    if spec.form == "experts":
        end = arguments.pointer(call, "offsets", tl.int32, spec) + matrix
        is_unused = tl.load(end) <= tl.load(end - 1, matrix > 0, other=0)
    return codes, scales, is_unused


@triton.jit
def _load_token(
    call: tl.tuple, row: tl.tensor, first: tl.tensor, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    if spec.a_format == "fp4":
        m = arguments.size(call, "m", spec)
        batch, token = row // m, row % m
        codes = arguments.pointer(call, "a_data", tl.uint8, spec)
        codes += (batch * arguments.word(call, "a_matrix_rows", spec) + token) * (k // 2)
        scales = arguments.pointer(call, "a_scales", tl.int32, spec)
        scales = scale_words(scales, batch, token, m, k)
        values = load_nvfp4(codes, scales, first, k, _TOKEN_BLOCK_K, spec)
    else:
        source = arguments.aligned_pointer(call, "a_data", float_type(spec.a_format), spec)
        ks = first + tl.arange(0, _TOKEN_BLOCK_K)[None, :]
        values = tl.load(source + row.to(tl.int64)[:, None] * k + ks, ks < k, other=0.0)
    return values


@triton.jit
def _load_token_fp32(
    call: tl.tuple, row: tl.tensor, first: tl.tensor, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    values = _load_token(call, row, first, k, spec).to(tl.float32)
    return values * GAIN if spec.a_format == "fp4" else values


@triton.jit
def load_nvfp4(
    codes: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    width: tl.constexpr,
    spec: tl.constexpr,
) -> tl.tensor:
    """Dequantizes [rows, width] values, from column `first` on. Those past K are zero.

    A thread takes eight codes and their scale, which become one 16-byte store.
    """
    octets = first // 8 + tl.arange(0, width // 8)[None, :]
    inside = octets < k // 8
    packed = tl.load(codes.to(tl.pointer_type(tl.int32))[:, None] + octets, inside, other=0)
    four_scales = tl.load(scales[:, None] + octets // 8 * 128, inside, other=0)
    scale_bytes = four_scales >> (octets // 2 % 4 * 8)
    parts = dequantize_words(
        tl.join(packed.to(tl.int16), (packed >> 16).to(tl.int16)),
        tl.join(scale_bytes, scale_bytes),
        mma_type(spec.a_format),
        spec.use_assembly,
    )
    in_order = tl.join(tl.join(parts[0], parts[2]), tl.join(parts[1], parts[3]))
    return in_order.reshape(codes.shape[0], width)


@triton.jit
def _store(
    call: tl.tuple,
    name: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    values: tl.tensor,
    spec: tl.constexpr,
) -> None:
    dtype: tl.constexpr = operand_type(spec.a_format, spec.in_fp8)
    ks = first + tl.arange(0, values.shape[1])[None, :]
    out = arguments.aligned_pointer(call, name, dtype, spec) + rows.to(tl.int64)[:, None] * k
    if spec.in_fp8:
        # On sm_89 Triton would convert by way of fp16 itself, but truncate. Rounding to fp16 here
        # keeps every bit that e4m3 has room for.
        values = values.to(tl.float16)
    tl.store(out + ks, values.to(dtype), ks < k)


@triton.jit
def _exponent(bits: tl.tensor) -> tl.tensor:
    """The exponent in the bits of an fp32 that is not negative. Zero gives -127."""
    return (bits >> 23) - 127


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (exponent + 127 << 23).to(tl.float32, bitcast=True)
