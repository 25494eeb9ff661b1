"""The GEMM on FP4 tensor cores, by `tl.dot_scaled`.

Weights take the MMA's M side, which must be 128 wide, so that `block_m` can be small.

With `use_tma`, codes and whole atoms of scales are loaded through tensor descriptors. That lets
Triton keep the scales in shared memory, and on tcgen05 start a step's MMAs before those of the step
before have ended. A tile that starts inside an atom, or takes only part of one, gathers its tokens'
scales through pointers instead.
"""

import triton
import triton.language as tl

from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.epilogue import store_tile
from hybrid_fp4.triton_kernels.tiles import (
    Tile,
    fence_before_first_tma,
    find_tile,
    k_steps,
    row_bytes,
    scale_words,
    tile_weights,
)


@triton.jit
def scaled_gemm(
    call: tl.tuple,
    spec: tl.constexpr,
    a_codes: tl.tensor_descriptor,
    a_atoms: tl.tensor_descriptor,
    b_codes: tl.tensor_descriptor,
    b_atoms: tl.tensor_descriptor,
    b2_codes: tl.tensor_descriptor,
    b2_atoms: tl.tensor_descriptor,
) -> None:
    group, tile = find_tile(call, tl.program_id(0) // spec.split_k, spec)
    m = arguments.size(group, "m", spec)
    k = arguments.size(group, "k", spec, spec.k_multiple)
    tokens = tl.minimum(tile.first_token + tl.arange(0, spec.block_m), m - 1)
    a_words = arguments.aligned_pointer(group, "a_scales", tl.int32, spec)
    a_words = scale_words(a_words, tile.batch, tokens, m, k)
    begin, end = k_steps(tile, k, spec)

    if spec.use_tma:
        fence_before_first_tma()
        acc = tl.zeros((spec.block_n, spec.block_m), tl.float32)
        up = tl.zeros((spec.block_n, spec.block_m), tl.float32)
        for step in range(begin, end):
            a = _codes_by_tma(a_codes, tile.batch, tile.first_token, step)
            if a_atoms is None:
                a_scales = _scales_by_pointers(a_words, step, k, spec)
            else:
                a_scales = _scales_by_tma(a_atoms, tile.batch, tile.first_token, step)
            acc = _add_step(acc, a, a_scales, b_codes, b_atoms, tile, step)
            if spec.epilogue.gated:
                up = _add_step(up, a, a_scales, b2_codes, b2_atoms, tile, step)
        if spec.epilogue.gated:
            # The epilogue takes gate and up rows in alternating runs of 8.
            runs = tl.join(acc, up).reshape(spec.block_n // 8, 8, spec.block_m, 2)
            acc = runs.permute(0, 3, 1, 2).reshape(spec.weight_rows, spec.block_m)
    else:
        b_rows, b_words = tile_weights(group, tile, spec)
        a_rows = arguments.aligned_pointer(group, "a_data", tl.uint8, spec)
        rows = tile.batch * arguments.word(group, "a_matrix_rows", spec) + tokens
        a_rows += rows * row_bytes(k, spec)
        acc = tl.zeros((spec.weight_rows, spec.block_m), tl.float32)
        for step in range(begin, end):
            a = _codes_by_pointers(a_rows, step, k, spec)
            a_scales = _scales_by_pointers(a_words, step, k, spec)
            b = _codes_by_pointers(b_rows, step, k, spec)
            b_scales = _scales_by_pointers(b_words, step, k, spec)
            acc = tl.dot_scaled(b, b_scales, "e2m1", a.T, a_scales, "e2m1", acc)
    store_tile(group, tile, acc, spec)


@triton.jit
def _add_step(
    acc: tl.tensor,
    a: tl.tensor,
    a_scales: tl.tensor,
    codes: tl.tensor_descriptor,
    atoms: tl.tensor_descriptor,
    tile: Tile,
    step: tl.tensor,
) -> tl.tensor:
    b = _codes_by_tma(codes, tile.matrix, tile.first_column, step)
    b_scales = _scales_by_tma(atoms, tile.matrix, tile.first_column, step)
    return tl.dot_scaled(b, b_scales, "e2m1", a.T, a_scales, "e2m1", acc)


@triton.jit
def _codes_by_tma(
    codes: tl.tensor_descriptor, matrix: tl.tensor, row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    rows: tl.constexpr = codes.block_shape[1]
    width: tl.constexpr = codes.block_shape[2]
    return codes.load([matrix, row, step * width]).reshape(rows, width)


@triton.jit
def _scales_by_tma(
    atoms: tl.tensor_descriptor, matrix: tl.tensor, row: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """Returns [128, block_k/16]. Triton recognizes this exact reordering as tcgen05's layout."""
    across: tl.constexpr = atoms.block_shape[2]
    loaded = atoms.load([matrix, row // 128, step * across, 0, 0])
    return loaded.reshape(1, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128, across * 4)


@triton.jit
def _codes_by_pointers(
    rows: tl.tensor, step: tl.tensor, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns [rows, block_k/2]."""
    across = step * (spec.block_k // 2) + tl.arange(0, spec.block_k // 2)[None, :]
    if spec.k_multiple == spec.block_k:
        codes = tl.load(rows[:, None] + across)
    else:
        codes = tl.load(rows[:, None] + across, across < row_bytes(k, spec), other=0)
    return codes


@triton.jit
def _scales_by_pointers(
    words: tl.tensor, step: tl.tensor, k: tl.tensor, spec: tl.constexpr
) -> tl.tensor:
    """Returns [rows, block_k/16]."""
    atoms: tl.constexpr = spec.block_k // 64
    atom_columns = step * atoms + tl.arange(0, atoms)[None, :]
    words = words[:, None] + atom_columns.to(tl.int64) * 128
    if spec.k_multiple == spec.block_k:
        four_scales = tl.load(words)
    else:
        # Scales past K are padding, and may be NaN.
        inside = k // 16 - atom_columns * 4
        four_scales = tl.load(words, inside > 0, other=0)
        four_scales = tl.where(inside >= 4, four_scales, four_scales & (1 << (inside & 3) * 8) - 1)
    scale_bytes = (four_scales[:, :, None] >> tl.arange(0, 4)[None, None, :] * 8).to(tl.uint8)
    return scale_bytes.reshape(words.shape[0], atoms * 4).to(tl.float8e4nv, bitcast=True)
