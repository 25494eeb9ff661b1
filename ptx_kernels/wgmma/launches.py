"""The launches of one wgmma product: the prepass, the GEMM, and stream-K's reduction."""

from collections.abc import Sequence
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.words import Word, operand, scratch
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    group_struct,
    problem_defines,
    table_capacity,
)
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Array, Struct, TensorMap
from hybrid_fp4.ptx_kernels.wgmma.stream_k import StreamK, stream_last_wave
from hybrid_fp4.ptx_kernels.wgmma.tile import WARPGROUP_ROWS, TileConfig, has_wide_stores

_PERMUTED_K = 128
_SPAN_VALUES = 1024
_COMB_ROWS = 32
_PREPASS_WARPS = 4
_NO_FP8_SCALES = Struct(tokens=scratch(), weights=scratch())


class _Buffers(NamedTuple):
    """One group's arguments, and what the prepass leaves for it."""

    position: int
    group: Struct
    tokens: Word
    fp8_scales: Struct


def describe(
    problem: Problem, target: Target, tile: TileConfig, split: int, streams: bool
) -> Program:
    builder = ProgramBuilder(problem)
    groups = [_reserve(problem, tile, builder, index) for index in _longest_first(problem, tile)]
    launches = [_prepass(problem, tile, builder, groups)] if tile.has_prepass(problem) else []

    schedule = Schedule(tile.block_m, tile.block_n(problem))
    staging_tokens = tile.staging_tokens(problem, target)
    records, tiles = [], 0
    for buffers in groups:
        tiles += schedule.tiles(problem, buffers.position)
        records.append(_record(problem, tile, buffers, staging_tokens, tiles))

    plan = StreamK()
    if streams:
        plan = stream_last_wave(
            tiles, ceil_div(problem.shapes[0][2], tile.block_k(problem)), target.sms
        )
    partials = builder.scratch.reserve(plan.slots * tile.block_m * tile.weight_rows * 4)
    stream_k = Struct(partials=partials, **plan._asdict())
    memory = tile.memory(problem, target, split)
    persistent = split * tile.k_warpgroups == 1
    if persistent and problem.form == "experts":
        # The kernel may lower its tiles, so that there are enough for more SMs.
        tiles = schedule._replace(block_m=tile.heights(problem)[0]).tiles(problem, 0)
    gemm = Launch(
        _gemm_source(problem, target, tile),
        blocks=min(max(tiles, plan.workers), target.sms) if persistent else tiles * split,
        threads=(tile.consumers + 1) * 128,
        params=Struct(
            table=builder.table(records),
            stream_k=stream_k,
            stages=memory.stages,
            buffer_offset=memory.buffer_offset,
        ),
        smem_bytes=memory.size,
        cluster=split,
        use_pdl=True,
        smem_carveout=100,
    )
    launches.append(gemm)
    if plan.workers:
        launches.append(_reduce(problem, target, tile, groups[0], stream_k))
    return builder.finish(*launches)


def _longest_first(problem: Problem, tile: TileConfig) -> list[int]:
    lengths = [tile.height(problem, m) * k for m, _, k in problem.shapes]
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _rows_of_a(problem: Problem, index: int) -> int:
    """Of one matrix."""
    return ceil_div(problem.shapes[index][0], problem.a_picks or 1)


def prepass_bytes(problem: Problem, tile: TileConfig, index: int) -> int:
    """Of one group's tokens."""
    row_bytes = round_up(problem.shapes[index][2], _PERMUTED_K) * tile.token_bytes
    return problem.batches * _rows_of_a(problem, index) * row_bytes


def _reserve(problem: Problem, tile: TileConfig, builder: ProgramBuilder, index: int) -> _Buffers:
    reserve = builder.scratch.reserve
    tokens, fp8_scales = operand(index, Field.A_DATA), _NO_FP8_SCALES
    if tile.has_prepass(problem):
        tokens = reserve(prepass_bytes(problem, tile, index))
    if tile.route == "fp8":
        rows = problem.batches * _rows_of_a(problem, index)
        weight_rows = (1 + problem.dual) * problem.count * problem.shapes[index][1]
        fp8_scales = Struct(tokens=reserve(rows * 4), weights=reserve(weight_rows * 4))
    return _Buffers(index, group_struct(problem, index), tokens, fp8_scales)


def _record(
    problem: Problem, tile: TileConfig, buffers: _Buffers, staging_tokens: int, work_end: int
) -> Struct:
    index = buffers.position
    m, n, k = problem.shapes[index]
    # In natural order a warp reads the same 16 bytes of 8 rows, so only a swizzle avoids conflicts.
    box, swizzled = (
        (tile.block_k(problem) // 2, tile.block_n(problem), 1),
        not tile.is_permuted(problem),
    )
    dims, strides = (k // 2, n, problem.count), (k // 2, n * k // 2)
    maps = [
        TensorMap(operand(index, field), dims, strides, box, box[0] * swizzled)
        for field in (Field.B_DATA, Field.B2_DATA)[: 1 + problem.dual]
    ]
    a_box_rows = tile.a_box_rows(problem, m)
    if not problem.a_gathered:
        maps.append(_token_map(problem, tile, buffers, a_box_rows))
    if staging_tokens:
        out, out_bytes = operand(index, Field.OUT), WARPGROUP_ROWS // (1 + problem.dual) * 2
        maps.append(_row_windows(out, problem.batches * m, n * 2, staging_tokens, out_bytes))
    return Struct(
        maps=Array(maps),
        group=buffers.group,
        fp8_scales=buffers.fp8_scales,
        tokens=buffers.tokens,
        a_box_rows=a_box_rows,
        work_end=work_end,
    )


def _token_map(problem: Problem, tile: TileConfig, buffers: _Buffers, box_rows: int) -> TensorMap:
    m, _, k = problem.shapes[buffers.position]
    matrix_rows, row_bytes, box_bytes = m, k * 2, 128
    if tile.has_prepass(problem):
        row_bytes = round_up(k, _PERMUTED_K) * tile.token_bytes
    elif problem.a_format == "fp4":
        matrix_rows += problem.a_row_gap
        row_bytes, box_bytes = k // 2, tile.block_k(problem) // 2
    dims, strides = (row_bytes, m, problem.batches), (row_bytes, matrix_rows * row_bytes)
    return TensorMap(buffers.tokens, dims, strides, (box_bytes, box_rows, 1), box_bytes)


def _row_windows(base: Word, rows: int, row_bytes: int, box_rows: int, box_bytes: int) -> TensorMap:
    """See `RowWindow` in `csrc/wgmma/config.cuh`. No box reaches the rows before `base`."""
    return TensorMap(
        Word(base.position, base.offset - box_rows * row_bytes),
        dims=(row_bytes, box_rows, rows + 1),
        strides=(row_bytes, row_bytes),
        box=(box_bytes, box_rows, 1),
        swizzle=box_bytes,
    )


def _gemm_source(problem: Problem, target: Target, tile: TileConfig) -> Source:
    registers = tile.registers(problem)
    mmas_per_group, groups_in_flight = tile.commit_groups(problem)
    defines = problem_defines(problem) | {
        "BLOCK_M": tile.block_m,
        "BLOCK_K": tile.block_k(problem),
        "NARROWEST_MMA": tile.widths(problem)[0],
        "LOWEST_M": tile.heights(problem)[0],
        "ROW_WARPGROUPS": tile.row_warpgroups,
        "K_WARPGROUPS": tile.k_warpgroups,
        "MMAS_PER_GROUP": mmas_per_group,
        "GROUPS_IN_FLIGHT": groups_in_flight,
        "PERMUTED": int(tile.is_permuted(problem)),
        "FUSED": int(tile.route == "fused"),
        "PREPASS": int(tile.has_prepass(problem)),
        "GATHERED": int(problem.a_gathered),
        "FP8": int(tile.route == "fp8"),
        "WHOLE_K_BLOCKS": int(all(k % tile.block_k(problem) == 0 for _, _, k in problem.shapes)),
        "WIDE_STORES": int(has_wide_stores(problem)),
        "STAGING_TOKENS": tile.staging_tokens(problem, target),
        "CAN_STREAM": int(problem.form == "dense" and tile.k_warpgroups == 1),
        "SFB_ATOM_ROWS": tile.sfb_atom_rows(problem),
        "MAX_STAGES": tile.stages(problem, target),
        "STAGE_BYTES": tile.stage_bytes(problem),
        "HEADER_BYTES": tile.header_bytes,
        "PRODUCER_REGISTERS": registers.producer,
        "CONSUMER_REGISTERS": registers.consumer,
    }
    return Source("wgmma/wgmma_gemm.cu", tuple(defines.items()))


def _prepass(
    problem: Problem, tile: TileConfig, builder: ProgramBuilder, groups: Sequence[_Buffers]
) -> Launch:
    is_fp8 = tile.route == "fp8"
    # For FP8, a CTA holds whole rows of every group.
    most_spans = ceil_div(max(k for _, _, k in problem.shapes), _SPAN_VALUES)
    warps = round_up(_PREPASS_WARPS, most_spans) if is_fp8 else _PREPASS_WARPS
    records, ctas = [], 0
    for buffers in groups:
        m, n, k = problem.shapes[buffers.position]
        rows = problem.batches * _rows_of_a(problem, buffers.position)
        spans = most_spans if is_fp8 else ceil_div(k, _SPAN_VALUES)
        combs = is_fp8 * (1 + problem.dual) * problem.count * round_up(n, ATOM_ROWS) // _COMB_ROWS
        weight_ctas = ceil_div(combs * spans, warps)
        ctas += weight_ctas + ceil_div(rows * spans, warps)
        record = Struct(
            group=buffers.group,
            tokens=buffers.tokens,
            fp8_scales=buffers.fp8_scales,
            a_matrix_rows=m + problem.a_row_gap,
            rows=rows,
            spans=spans,
            weight_ctas=weight_ctas,
            combs=combs,
            work_end=ctas,
        )
        records.append(record)
    defines = (
        ("READS_LAST", int(problem.form == "experts")),
        ("A_FORMAT", problem.a_format),
        ("TABLE_CAPACITY", table_capacity(problem)),
        ("PERMUTED", int(tile.is_permuted(problem))),
        ("FP8", int(is_fp8)),
    )
    source, table = Source("wgmma/prepass.cu", defines), builder.table(records)
    # An SM must drain to move memory between L1 and smem, which would delay the GEMM.
    return Launch(source, ctas, warps * 32, table, use_pdl=True, smem_carveout=100)


def _reduce(
    problem: Problem, target: Target, tile: TileConfig, buffers: _Buffers, stream_k: Struct
) -> Launch:
    """One large CTA for each SM, since small ones would crowd onto those that finish first."""
    warps = 24 if problem.dual else 32  # A gate needs more than 64 registers.
    defines = problem_defines(problem) | {
        "FP8": int(tile.route == "fp8"),
        "WIDE_STORES": int(has_wide_stores(problem)),
        "WARPS": warps,
    }
    params = Struct(
        group=buffers.group,
        fp8_scales=buffers.fp8_scales,
        stream_k=stream_k,
        block_m=tile.block_m,
        block_n=tile.block_n(problem),
    )
    source = Source("wgmma/reduce.cu", tuple(defines.items()))
    return Launch(source, target.sms, warps * 32, params, use_pdl=True, smem_carveout=100)
