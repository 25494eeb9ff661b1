"""The kernels that carry a gradient back through NVFP4 weights [N, K].

That GEMM sums over N, across the blocks, so no scale can be left for an epilogue. The weights are
rounded to 16 bits with all of their scales, to the bits of `NVFP4Tensor.dequantize`.
"""

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.e2m1 import GAIN, mma_type
from hybrid_fp4.triton_kernels.sliced.prepass import load_nvfp4
from hybrid_fp4.triton_kernels.tiles import scale_words, tile_at


@triton.jit
def dequantize_columns(call: tl.tuple, spec: tl.constexpr) -> None:
    """Writes `slice_columns` columns of a matrix, from `slice_start` on, as a contiguous `out`."""
    width = arguments.size(call, "slice_columns", spec, 16)
    steps = tl.cdiv(width, spec.block_n)
    rows = tl.program_id(0) // steps * spec.block_k + tl.arange(0, spec.block_k)
    first = tl.program_id(0) % steps * spec.block_n
    start = arguments.size(call, "slice_start", spec, 16)
    values = _load_weights(call, first * 0, rows, start + first, spec)
    columns = first + tl.arange(0, spec.block_n)[None, :]
    out = arguments.aligned_pointer(call, "out", mma_type(spec.a_format), spec)
    inside = (rows < arguments.size(call, "n", spec))[:, None] & (columns < width)
    tl.store(out + rows.to(tl.int64)[:, None] * width + columns, values, inside)


@triton.jit
def experts_input_gradient(call: tl.tuple, spec: tl.constexpr) -> None:
    """`out` [M, K] is `a` [M, N] times each row's expert. Rows of no expert come out zero.

    An expert meets few tokens, so its weights are dequantized in the main loop, and not to memory.
    """
    dtype: tl.constexpr = mma_type(spec.a_format)
    n = arguments.size(call, "n", spec, spec.n_multiple)
    k = arguments.size(call, "k", spec, 16)
    tile = tile_at(call, tl.program_id(0), tl.cdiv(k, spec.block_n), spec)
    tokens = tile.first_token + tl.arange(0, spec.block_m)[:, None]
    is_own = tokens < tile.token_end
    gradient = arguments.aligned_pointer(call, "a_data", dtype, spec) + tokens.to(tl.int64) * n
    acc = tl.zeros((spec.block_m, spec.block_n), tl.float32)
    for first in range(0, tl.where(tile.has_weights, n, 0), spec.block_k):
        rows = first + tl.arange(0, spec.block_k)
        terms = tl.load(gradient + rows[None, :], is_own & (rows < n)[None, :], other=0.0)
        acc = tl.dot(terms, _load_weights(call, tile.matrix, rows, tile.first_column, spec), acc)
    columns = tile.first_column + tl.arange(0, spec.block_n)[None, :]
    out = arguments.aligned_pointer(call, "out", dtype, spec)
    tl.store(out + tokens.to(tl.int64) * k + columns, acc.to(dtype), is_own & (columns < k))


@triton.jit
def _load_weights(
    call: tl.tuple, matrix: tl.tensor, rows: tl.tensor, first: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """`block_n` columns of `rows`, from column `first` on. Rows past N repeat the last one."""
    n, k = arguments.size(call, "n", spec), arguments.size(call, "k", spec, 16)
    rows = tl.minimum(rows, n - 1)
    codes = arguments.aligned_pointer(call, "b_data", tl.uint8, spec)
    codes += (matrix.to(tl.int64) * n + rows) * (k // 2)
    scales = arguments.aligned_pointer(call, "b_scales", tl.int32, spec)
    values = load_nvfp4(
        codes, scale_words(scales, matrix, rows, n, k), first, k, spec.block_n, spec
    )
    gains = arguments.pointer(call, "b_global_scale", tl.float32, spec)
    gains += matrix * arguments.word(call, "b_matrix_stride", spec)
    gains = tl.load(gains + rows * arguments.word(call, "b_row_stride", spec)) * GAIN
    return (values.to(tl.float32) * gains[:, None]).to(values.dtype)
