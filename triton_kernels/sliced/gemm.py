"""The GEMM of the tokens with one slice. The prepass has made both into ordinary matrices."""

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.e2m1 import GAIN
from hybrid_fp4.triton_kernels.epilogue import store_tile
from hybrid_fp4.triton_kernels.sliced.prepass import operand_type
from hybrid_fp4.triton_kernels.tiles import Tile, fence_before_first_tma, tile_at


@triton.jit
def sliced_gemm(
    call: tl.tuple, spec: tl.constexpr, tokens: tl.tensor_descriptor, weights: tl.tensor_descriptor
) -> None:
    if spec.use_tma:
        fence_before_first_tma()
    if spec.flatten:
        tiles = arguments.size(call, "tile_end", spec)
        for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _compute_tile(call, index, tokens, weights, spec)
    else:
        _compute_tile(call, tl.program_id(0), tokens, weights, spec)


@triton.jit
def _compute_tile(
    call: tl.tuple,
    index: tl.tensor,
    tokens: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    spec: tl.constexpr,
) -> None:
    """A partial tile also multiplies the tokens after its own, but does not store those sums."""
    m = arguments.size(call, "m", spec)
    k = arguments.size(call, "k", spec, spec.k_multiple)
    n_tiles = arguments.size(call, "slice_columns", spec) // spec.block_n
    tile = tile_at(call, index, n_tiles, spec)
    token_row = tile.batch * m + tile.first_token
    weight_row = (tile.matrix * n_tiles + tile.first_column // spec.block_n) * spec.weight_rows
    token_rows = token_row + tl.arange(0, spec.block_m)
    weight_rows = weight_row + tl.arange(0, spec.weight_rows)
    token_end = tile.batch * m + tile.token_end

    steps = tl.cdiv(k, spec.block_k)
    if spec.form == "experts":
        steps = tl.where(tile.has_weights, steps, 0)
    acc = tl.zeros((spec.weight_rows, spec.block_m), tl.float32)
    for step in range(steps):
        if spec.use_tma:
            a = tokens.load([token_row, step * spec.block_k])
            b = weights.load([weight_row, step * spec.block_k])
        else:
            a = _load(call, "expanded", tl.minimum(token_rows, token_end - 1), step, k, spec)
            b = _load(call, "weights", weight_rows, step, k, spec)
        acc = tl.dot(b, a.T, acc)

    if spec.in_fp8:
        weight_scales = arguments.pointer(call, "weight_scales", tl.float32, spec) + weight_rows
        token_scales = arguments.pointer(call, "token_scales", tl.float32, spec) + token_rows
        acc *= tl.load(weight_scales, tile.has_weights, 0.0)[:, None]
        acc *= tl.load(token_scales, tile.has_weights & (token_rows < token_end), 0.0)[None, :]
    else:
        acc *= GAIN * GAIN if spec.a_format == "fp4" else GAIN
    column = arguments.size(call, "slice_start", spec, spec.block_n) + tile.first_column
    tile = Tile(tile.batch, tile.matrix, column, tile.first_token, tile.token_end, tile.has_weights)
    store_tile(call, tile, acc, spec)


@triton.jit
def _load(
    call: tl.tuple,
    name: tl.constexpr,
    rows: tl.tensor,
    step: tl.tensor,
    k: tl.tensor,
    spec: tl.constexpr,
) -> tl.tensor:
    """Loads one step of an operand through pointers, where TMA cannot be used."""
    base = arguments.aligned_pointer(call, name, operand_type(spec.a_format, spec.in_fp8), spec)
    ks = tl.arange(0, spec.block_k)[None, :]
    values = base + rows.to(tl.int64)[:, None] * k + ks + step * spec.block_k
    if spec.k_multiple == spec.block_k:
        loaded = tl.load(values)
    else:
        loaded = tl.load(values, ks < k - step * spec.block_k, other=0.0)
    return loaded
