"""Turns a tile's fp32 accumulators, [weight rows, tokens], into output.

With split-K, each program stores its partial sums, and `add_partials` finishes the tile.
"""

import triton
import triton.language as tl

from hybrid_fp4.core.formats import FLOAT_CODES
from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.activations import activate, up_factor
from hybrid_fp4.triton_kernels.tiles import Tile, find_tile, weight_columns

REDUCE_BLOCK_M = tl.constexpr(16)

_FP16, _BF16, _FP32 = (tl.constexpr(FLOAT_CODES[name]) for name in ("fp16", "bf16", "fp32"))


@triton.constexpr_function
def float_type(name: str) -> tl.dtype:
    return {"fp16": tl.float16, "bf16": tl.bfloat16, "fp32": tl.float32}[name]


@triton.jit
def store_tile(group: tl.tensor, tile: Tile, acc: tl.tensor, spec: tl.constexpr) -> None:
    tokens = tl.arange(0, spec.block_m)
    if spec.split_k == 1:
        _store_output(group, tile, tile.first_token + tokens, acc, spec)
    else:
        mask = (tile.first_token + tokens < tile.token_end)[None, :]
        tl.store(_partials(group, tl.program_id(0), tokens, spec), acc, mask)


@triton.jit
def add_partials(call: tl.tuple, spec: tl.constexpr) -> None:
    """Split-K's reduction. It adds the parts in a fixed order, so the bits never vary."""
    slices: tl.constexpr = spec.block_m // REDUCE_BLOCK_M
    index = tl.program_id(0) // slices
    group, tile = find_tile(call, index, spec)
    tokens = tl.program_id(0) % slices * REDUCE_BLOCK_M + tl.arange(0, REDUCE_BLOCK_M)
    mask = (tile.first_token + tokens < tile.token_end)[None, :]
    acc = tl.zeros((spec.weight_rows, REDUCE_BLOCK_M), tl.float32)
    for part in tl.static_range(spec.split_k):
        partials = _partials(group, index * spec.split_k + part, tokens, spec)
        acc += tl.load(partials, mask, other=0.0)
    _store_output(group, tile, tile.first_token + tokens, acc, spec)


@triton.jit
def _partials(
    group: tl.tensor, program: tl.tensor, tokens: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    base = arguments.aligned_pointer(group, "partials", tl.float32, spec)
    base += program.to(tl.int64) * (spec.block_m * spec.weight_rows)
    return base + tokens[None, :] * spec.weight_rows + tl.arange(0, spec.weight_rows)[:, None]


@triton.jit
def _store_output(
    group: tl.tensor, tile: Tile, tokens: tl.tensor, acc: tl.tensor, spec: tl.constexpr
) -> None:
    # The two scales are applied one after the other, since their product can underflow where the
    # result does not.
    if spec.a_format == "fp4":
        acc *= _a_scales(group, tile, tokens, spec)
    b_scales, bias = _weight_scales_and_bias(group, tile, spec)
    values = acc * b_scales[:, None] + bias[:, None]
    if spec.epilogue.gated:
        runs = values.reshape(spec.block_n // 8, 2, 8, tokens.shape[0]).permute(0, 2, 3, 1)
        gate, up = tl.split(runs.reshape(spec.block_n, tokens.shape[0], 2))
        values = activate(gate, spec) * up_factor(up, spec)
    else:
        values = activate(values, spec)

    n = arguments.size(group, "n", spec, spec.n_multiple)
    columns = tile.first_column + tl.arange(0, spec.block_n)
    out = arguments.aligned_pointer(group, "out", float_type(spec.epilogue.out_format), spec)
    rows = tile.batch.to(tl.int64) * arguments.size(group, "m", spec) + tokens
    tl.store(
        out + rows[None, :] * n + columns[:, None],
        values.to(float_type(spec.epilogue.out_format)),
        (tokens < tile.token_end)[None, :] & (columns < n)[:, None],
    )


# Tokens of no expert get zeros for scales and biases, and every activation maps zero to zero.


@triton.jit
def _a_scales(group: tl.tensor, tile: Tile, tokens: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """The global scale of `a`: one number, or [1, tokens] if each row has its own."""
    scales = arguments.pointer(group, "a_global_scale", tl.float32, spec)
    scales += tile.batch * arguments.word(group, "a_matrix_stride", spec)
    if spec.a_row_scales:
        scales += tokens * arguments.word(group, "a_row_stride", spec)
        end = tl.where(tile.has_weights, tile.token_end, 0)
        result = tl.load(scales, tokens < end, other=0.0)[None, :]
    else:
        result = tl.load(scales, tile.has_weights, other=0.0)
    return result


@triton.jit
def _weight_scales_and_bias(group: tl.tensor, tile: Tile, spec: tl.constexpr) -> tl.tuple:
    """The global scale and the bias that belong to each of the tile's weight rows."""
    columns, is_up = weight_columns(tile, spec)
    mask = columns < tl.where(tile.has_weights, arguments.size(group, "n", spec), 0)
    scales = _global_scales(group, "b", tile.matrix, columns, mask & ~is_up, spec)
    bias = _bias(group, "bias", tile.matrix, columns, mask & ~is_up, spec)
    if spec.epilogue.gated:
        scales += _global_scales(group, "b2", tile.matrix, columns, mask & is_up, spec)
        bias += _bias(group, "bias2", tile.matrix, columns, mask & is_up, spec)
    return scales, bias


@triton.jit
def _global_scales(
    group: tl.tensor,
    operand: tl.constexpr,
    matrix: tl.tensor,
    rows: tl.tensor,
    mask: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    scales = arguments.pointer(group, operand + "_global_scale", tl.float32, spec)
    scales += matrix * arguments.word(group, operand + "_matrix_stride", spec)
    return tl.load(scales + rows * arguments.word(group, operand + "_row_stride", spec), mask, 0.0)


@triton.jit
def _bias(
    group: tl.tensor,
    name: tl.constexpr,
    matrix: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Loads a bias as fp32. Its type and presence are known only at run time, so masks decide."""
    kind = arguments.word(group, name + "_format", spec).to(tl.int32)
    kind = tl.where(arguments.word(group, name + "_data", spec) != 0, kind, -1)
    kind = tl.where(mask, kind, -1)
    index = matrix * arguments.word(group, name + "_matrix_stride", spec) + columns
    wide = arguments.pointer(group, name + "_data", tl.float32, spec) + index
    narrow = arguments.pointer(group, name + "_data", tl.int16, spec) + index
    bits = tl.load(narrow, (kind == _FP16) | (kind == _BF16), other=0)
    fp16 = bits.to(tl.float16, bitcast=True).to(tl.float32)
    bf16 = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return tl.where(kind == _FP16, fp16, bf16) + tl.load(wide, kind == _FP32, other=0.0)
