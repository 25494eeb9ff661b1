"""The launch of `csrc/tcgen05/tcgen05_gemm.cu` for a problem, a tile and a split of K."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.launch_args import Word, operand
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K, ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import ProgramBuilder, group_struct, problem_defines
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import nvfp4_members
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Array, Struct, TensorMap
from hybrid_fp4.ptx_kernels.tcgen05.tile import (
    ATOM_ROW_BYTES,
    EPILOGUE_WARPS,
    ROW_BYTES,
    TileConfig,
)

_SF_MAP_ROW_BYTES = 256  # The longest side that a box may have.


def describe(problem: Problem, target: Target, tile: TileConfig, split: int) -> Program:
    builder = ProgramBuilder(problem)
    deepest_first = sorted(range(len(problem.shapes)), key=lambda i: -problem.shapes[i][2])
    records, tiles = [], 0
    for index in deepest_first:
        tiles += tile.schedule.tiles(problem, index)
        maps = Array(_tensor_maps(problem, index, tile))
        group, output = group_struct(problem, index), nvfp4_members(problem)
        records.append(Struct(maps=maps, group=group, work_end=tiles, **output))

    matrices, splits_k = 1 + problem.dual, split > 1
    stages = tile.stages(matrices, splits_k, target.smem_bytes)
    smem_bytes = tile.smem_bytes(matrices, splits_k, stages)
    defines = problem_defines(problem) | {
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "CTA_GROUP": tile.cta_group,
        "SWAP_AB": int(tile.swap_ab),
        "TOKEN_BOX_ROWS": tile.token_box_rows,
        "STAGES": stages,
        "PARTIAL_SLOTS": tile.partial_slots(splits_k),
        "SMEM_BYTES": smem_bytes,
        "SF_MAP_ROW_BYTES": _SF_MAP_ROW_BYTES,
    }
    clusters = tiles if splits_k else min(tiles, target.sms // tile.cta_group)
    cluster = tile.cta_group * split
    gemm = Launch(
        Source("tcgen05/tcgen05_gemm.cu", tuple(defines.items())),
        blocks=clusters * cluster,
        threads=(EPILOGUE_WARPS + 2 + tile.swap_ab) * 32,
        params=builder.table(records),
        smem_bytes=smem_bytes,
        cluster=cluster,
        use_pdl=True,
    )
    return builder.finish(gemm)


def _tensor_maps(problem: Problem, index: int, tile: TileConfig) -> list[TensorMap]:
    """In the order of `Record::maps`."""
    m, n, k = problem.shapes[index]
    tokens, weights = (problem.batches, m, k), (problem.count, n, k)
    maps = []
    fields = (Field.B_DATA, Field.B_SCALES), (Field.B2_DATA, Field.B2_SCALES)
    for codes, scales in fields[: 1 + problem.dual]:
        maps.append(_code_map(operand(index, codes), weights, tile.block_n // tile.cta_group))
        maps.append(_scale_map(operand(index, scales), weights, tile.block_n))
    a_data = operand(index, Field.A_DATA)
    maps.append(_code_map(a_data, tokens, tile.token_box_rows, problem.a_row_gap))
    if not tile.swap_ab:
        maps.append(_scale_map(operand(index, Field.A_SCALES), tokens, tile.token_box_rows))
    return maps


def _code_map(base: Word, shape: tuple[int, int, int], box_rows: int, gap: int = 0) -> TensorMap:
    matrices, rows, k = shape
    return TensorMap(
        base,
        dims=(k // 2, rows, matrices),
        strides=(k // 2, (rows + gap) * k // 2),
        box=(ROW_BYTES, box_rows, 1),
        swizzle=ROW_BYTES,
    )


def _scale_map(base: Word, shape: tuple[int, int, int], box_rows: int) -> TensorMap:
    """Unlike a linear copy, a map is clipped, and can signal the other CTA of a pair."""
    matrices, rows, k = shape
    side = _SF_MAP_ROW_BYTES
    across, down = ceil_div(k, ATOM_K) * ATOM_BYTES, ceil_div(rows, ATOM_ROWS)
    return TensorMap(
        base,
        dims=(side, across // side, down, matrices),
        strides=(side, across, down * across),
        box=(side, ATOM_ROW_BYTES // side, ceil_div(box_rows, ATOM_ROWS), 1),
    )
