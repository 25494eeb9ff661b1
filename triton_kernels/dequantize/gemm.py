"""The GEMM without FP4 tensor cores: tiles are dequantized to 16 bits, exactly, for `tl.dot`.

Weights are loaded as 16-bit words of four codes, and each of the four positions gets a dot of its
own. So dequantizing is elementwise and stays in the registers that feed the MMA. `expand` writes
the activations in the matching order: within each BLOCK_K, value 4i + j goes to index 32j + i.
"""

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.e2m1 import GAIN, dequantize_words, mma_type
from hybrid_fp4.triton_kernels.epilogue import float_type, store_tile
from hybrid_fp4.triton_kernels.tiles import (
    find_tile,
    k_steps,
    row_bytes,
    scale_words,
    tile_weights,
)

BLOCK_K = tl.constexpr(128)
EXPAND_BLOCK_M = tl.constexpr(16)

_WORDS = tl.constexpr(BLOCK_K // 4)


@triton.jit
def dequantize_gemm(call: tl.tuple, spec: tl.constexpr) -> None:
    group, tile = find_tile(call, tl.program_id(0) // spec.split_k, spec)
    m = arguments.size(group, "m", spec)
    k = arguments.size(group, "k", spec, spec.k_multiple)
    dtype: tl.constexpr = mma_type(spec.a_format)

    tokens = tile.first_token + tl.arange(0, spec.block_m)
    rows = tile.batch.to(tl.int64) * m + tokens
    expanded = arguments.aligned_pointer(group, "expanded", dtype, spec)
    expanded += rows[:, None] * (tl.cdiv(k, BLOCK_K) * BLOCK_K) + tl.arange(0, _WORDS)[None, :]
    mask = (tokens < tile.token_end)[:, None]
    codes, scales = tile_weights(group, tile, spec)

    acc = tl.zeros((spec.weight_rows, spec.block_m), tl.float32)
    begin, end = k_steps(tile, k, spec)
    for step in range(begin, end):
        weights = _load_dequantized(codes, scales, step, k, spec)
        for position in tl.static_range(4):
            a = tl.load(expanded + step * BLOCK_K + position * _WORDS, mask, other=0.0)
            acc = tl.dot(weights[position], a.T, acc)
    store_tile(group, tile, acc * (GAIN * GAIN if spec.a_format == "fp4" else GAIN), spec)


@triton.jit
def expand(call: tl.tuple, spec: tl.constexpr) -> None:
    """Writes `a` as 16-bit floats in the order that the GEMM reads, K padded with zeros."""
    group, unit = arguments.find_group(call, tl.program_id(0), "expand_end", spec)
    m = arguments.size(group, "m", spec)
    k = arguments.size(group, "k", spec, spec.k_multiple)
    steps, token_tiles = tl.cdiv(k, BLOCK_K), tl.cdiv(m, EXPAND_BLOCK_M)
    step, batch = unit % steps, unit // steps // token_tiles
    tokens = unit // steps % token_tiles * EXPAND_BLOCK_M + tl.arange(0, EXPAND_BLOCK_M)
    readable = tl.minimum(tokens, m - 1)
    rows = batch * arguments.word(group, "a_matrix_rows", spec) + readable

    if spec.a_format == "fp4":
        codes = arguments.aligned_pointer(group, "a_data", tl.uint8, spec)
        codes += rows * row_bytes(k, spec)
        scales = arguments.aligned_pointer(group, "a_scales", tl.int32, spec)
        scales = scale_words(scales, batch, readable, m, k)
        parts = _load_dequantized(codes, scales, step, k, spec)
    else:
        source = arguments.aligned_pointer(group, "a_data", float_type(spec.a_format), spec)
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(source + rows[:, None] * k + ks, ks < k, other=0.0)
        even, odd = tl.split(tl.reshape(values, (EXPAND_BLOCK_M, _WORDS, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        parts = first, second, third, fourth

    expanded = arguments.aligned_pointer(group, "expanded", mma_type(spec.a_format), spec)
    expanded += ((batch.to(tl.int64) * m + tokens)[:, None] * steps + step) * BLOCK_K
    for position in tl.static_range(4):
        indices = tl.arange(0, _WORDS)[None, :] + position * _WORDS
        tl.store(expanded + indices, parts[position], (tokens < m)[:, None])


@triton.jit
def _load_dequantized(
    codes: tl.tensor,
    scales: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """Loads one step of K. Returns four tensors [rows, 32], one for each position in a word."""
    words = tl.arange(0, _WORDS)[None, :]
    word_rows = tl.multiple_of(codes.to(tl.pointer_type(tl.int16)), min(spec.k_multiple // 2, 16))
    codes = word_rows[:, None] + words
    scales += tl.cast(step, tl.int64) * 256
    if spec.k_multiple == BLOCK_K:
        packed = tl.load(codes + step * _WORDS)
        four_scales = tl.where(words < 16, tl.load(scales)[:, None], tl.load(scales + 128)[:, None])
    else:
        # Scales past K are padding, and may be NaN.
        inside = words < (k - step * BLOCK_K) // spec.k_multiple * (spec.k_multiple // 4)
        packed = tl.load(codes + step * _WORDS, inside, other=0)
        second = tl.load(scales + tl.where(k > step * BLOCK_K + 64, 128, 0))
        four_scales = tl.where(words < 16, tl.load(scales)[:, None], second[:, None])
        four_scales = tl.where(inside, four_scales, 0)
    scale_bytes = four_scales >> (words // 4 % 4 * 8)
    return dequantize_words(packed, scale_bytes, mma_type(spec.a_format), spec.use_assembly)
