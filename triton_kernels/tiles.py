"""Which output tile a program computes. A token is a row of `a` and of the output."""

from typing import NamedTuple

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments

# Grouped ordering: consecutive programs go down this many tiles of M before they move along N, so
# that both operands stay in L2.
_GROUP_M = tl.constexpr(8)


class Tile(NamedTuple):
    batch: tl.tensor
    """The index of the matrix in a stack of `a` and of the output."""
    matrix: tl.tensor
    """The index of the matrix in a stack of `b`."""
    first_column: tl.tensor
    first_token: tl.tensor
    token_end: tl.tensor
    """The end of the group's or expert's tokens. It is 0 in a program that has no tile."""
    has_weights: tl.tensor
    """False for tokens that belong to no expert, which come out zero."""


@triton.jit
def find_tile(call: tl.tuple, index: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """Returns the record of the group that holds tile `index`, and the `Tile`."""
    group, index = arguments.find_group(call, index, "tile_end", spec)
    n_tiles = tl.cdiv(arguments.size(group, "n", spec), spec.block_n)
    return group, tile_at(group, index, n_tiles, spec)


@triton.jit
def tile_at(group: tl.tensor, index: tl.tensor, n_tiles: tl.tensor, spec: tl.constexpr) -> Tile:
    """Locates tile `index` of one group, whose output is `n_tiles` tiles wide."""
    m = arguments.size(group, "m", spec)
    count = arguments.size(group, "count", spec)
    zero = index * 0
    if spec.form == "experts":
        matrix, begin, end, index = _find_expert(group, index, m, count, n_tiles, spec)
        batch = zero
    else:
        per_matrix = tl.cdiv(m, spec.block_m) * n_tiles
        matrix = index // per_matrix
        batch, begin, end, index = matrix, zero, m, index % per_matrix

    first_m_tile = index // (n_tiles * _GROUP_M) * _GROUP_M
    m_tiles = tl.maximum(tl.minimum(tl.cdiv(end - begin, spec.block_m) - first_m_tile, _GROUP_M), 1)
    index -= first_m_tile * n_tiles
    first_token = begin + (first_m_tile + index % m_tiles) * spec.block_m
    has_weights = (matrix < count) & (begin < end)
    matrix = tl.where(has_weights, matrix, 0)
    return Tile(batch, matrix, index // m_tiles * spec.block_n, first_token, end, has_weights)


@triton.jit
def fence_before_first_tma() -> None:
    """Adds a proxy fence that Triton leaves out. `csrc/common/pipeline.cuh` explains the hazard.

    On tcgen05, Triton's prologue reads the address of tensor memory from shared memory, and its
    first TMA load then overwrites that word.
    """
    tl.inline_asm_elementwise(
        "fence.proxy.async.shared::cta; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
    )
    tl.debug_barrier()


@triton.jit
def k_steps(tile: Tile, k: tl.tensor, spec: tl.constexpr) -> tl.tuple:
    """This program's range of main-loop steps. Adjacent programs split the K of one tile."""
    steps = tl.where(tile.has_weights, tl.cdiv(k, spec.block_k), 0)
    part = tl.program_id(0) % spec.split_k
    return steps * part // spec.split_k, steps * (part + 1) // spec.split_k


@triton.jit
def weight_columns(tile: Tile, spec: tl.constexpr) -> tl.tuple:
    """For each of the tile's weight rows, its column of the output and whether it is from `b2`.

    Gate and up rows alternate in runs of 8, so an MMA leaves a gate and its up value in one thread.
    """
    rows = tl.arange(0, spec.weight_rows)
    if spec.epilogue.gated:
        columns, is_up = rows // 16 * 8 + rows % 8, rows // 8 % 2 == 1
    else:
        columns, is_up = rows, rows < 0
    return tile.first_column + columns, is_up


@triton.jit
def tile_weights(group: tl.tensor, tile: Tile, spec: tl.constexpr) -> tl.tuple:
    """For each of the tile's weight rows, pointers to its codes (bytes) and its `scale_words`.

    Rows past N repeat the last one, so loads need no mask for them.
    """
    n = arguments.size(group, "n", spec)
    k = arguments.size(group, "k", spec, spec.k_multiple)
    columns, is_up = weight_columns(tile, spec)
    codes = arguments.aligned_pointer(group, "b_data", tl.uint8, spec)
    scales = arguments.aligned_pointer(group, "b_scales", tl.int32, spec)
    if spec.epilogue.gated:
        codes = tl.where(is_up, arguments.aligned_pointer(group, "b2_data", tl.uint8, spec), codes)
        up_scales = arguments.aligned_pointer(group, "b2_scales", tl.int32, spec)
        scales = tl.where(is_up, up_scales, scales)
    rows = tl.minimum(columns, n - 1)
    codes += (tile.matrix.to(tl.int64) * n + rows) * row_bytes(k, spec)
    return codes, scale_words(scales, tile.matrix, rows, n, k)


@triton.jit
def row_bytes(k: tl.tensor, spec: tl.constexpr) -> tl.tensor:
    """K / 2, in a form that shows the compiler its alignment."""
    return k // spec.k_multiple * (spec.k_multiple // 2)


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit
def _find_expert(
    group: tl.tensor,
    index: tl.tensor,
    m: tl.tensor,
    count: tl.tensor,
    n_tiles: tl.tensor,
    spec: tl.constexpr,
) -> tl.tuple:
    """The expert that owns tile `index`, its rows, and the tile's index within the expert.

    An end is clamped between the one before it and M. Rows past the last end count as expert
    `count`.
    """
    offsets = arguments.pointer(group, "offsets", tl.int32, spec)
    experts = tl.arange(0, spec.expert_slots)
    given_ends = tl.load(offsets + experts, experts < count, other=m)
    given_begins = tl.load(offsets + experts - 1, (experts > 0) & (experts <= count), other=0)
    begins = tl.minimum(tl.maximum(tl.associative_scan(given_begins, 0, _larger), 0), m)
    ends = tl.minimum(tl.maximum(given_ends, begins), m)
    tiles = tl.where(experts <= count, tl.cdiv(ends - begins, spec.block_m) * n_tiles, 0)
    index_within = index - (tl.cumsum(tiles, 0) - tiles)
    mine = (index_within >= 0) & (index_within < tiles)
    return (
        tl.sum(tl.where(mine, experts, 0)),
        tl.sum(tl.where(mine, begins, 0)),
        tl.sum(tl.where(mine, ends, 0)),
        tl.sum(tl.where(mine, index_within, 0)),
    )


@triton.jit
def scale_words(
    scales: tl.tensor, matrix: tl.tensor, rows: tl.tensor, height: tl.tensor, k: tl.tensor
) -> tl.tensor:
    """Int32 pointers to the first four scales of `rows`. The next four are 128 words later."""
    atom_rows = matrix.to(tl.int64) * tl.cdiv(height, 128) + rows // 128
    return scales + atom_rows * tl.cdiv(k, 64) * 128 + rows % 32 * 4 + rows // 32 % 4
