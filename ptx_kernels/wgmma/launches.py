"""The launches of one wgmma GEMM: the prepass, the GEMM, and stream-K's reduction."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.launch_args import Word, operand
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels import prepass
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    has_wide_stores,
    problem_defines,
)
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import nvfp4_members
from hybrid_fp4.ptx_kernels.prepass import GroupInputs
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Array, Struct, TensorMap
from hybrid_fp4.ptx_kernels.stream_k import StreamK, describe_reduce, stream_last_wave
from hybrid_fp4.ptx_kernels.weight_caching import weight_caching
from hybrid_fp4.ptx_kernels.wgmma.tile import WARPGROUP_ROWS, WIDTH_STEP, TileConfig

_BAND = 8  # As `Tiling::kBand`.
_MOST_SMALL_TILES = 1 << 13
_POWERS_OF_TWO = Array([1 << bits for bits in range(9)])


def describe(
    problem: Problem, target: Target, tile: TileConfig, split: int, streams: bool
) -> Program:
    builder = ProgramBuilder(problem)
    conversion = tile.prepass(problem)
    order = _longest_first(problem, tile)
    groups = [prepass.reserve(conversion, problem, builder, index) for index in order]
    launches = (
        [prepass.describe(conversion, problem, target, builder, groups)] if conversion else []
    )

    schedule = Schedule(tile.block_m, tile.cluster_n(problem))
    staging_tokens = tile.staging_tokens(problem, target)
    records, tiles = [], 0
    for inputs in groups:
        tiles += schedule.tiles(problem, inputs.position)
        records.append(_record(problem, tile, inputs, staging_tokens, tiles))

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
        # The kernel may pick a smaller block_m, which gives tiles for more SMs.
        tiles = schedule._replace(block_m=tile.heights(problem)[0]).tiles(problem, 0)
    gemm = Launch(
        _gemm_source(problem, target, tile),
        blocks=min(max(tiles, plan.workers), target.sms) if persistent else tiles * split,
        threads=(tile.consumers + 1) * 128,
        params=Struct(
            grid=_small_grid(problem, tile, split),
            split=_small_divisor(split),
            stages=memory.stages,
            buffer_offset=memory.buffer_offset,
            caching=weight_caching(problem, target, tile.block_m, tiles * split, target.sms),
            stream_k=stream_k,
            powers_of_two=_POWERS_OF_TWO,
            table=builder.table(records),
        ),
        smem_bytes=memory.size,
        cluster=split,
        use_pdl=True,
        smem_carveout=100,
    )
    launches.append(gemm)
    if plan.workers:
        mma_format = tile.mma_format(problem)
        launches.append(describe_reduce(problem, target, schedule, groups[0], stream_k, mma_format))
    return builder.finish(*launches)


def _small_grid(problem: Problem, tile: TileConfig, split: int) -> Struct:
    """See `csrc/wgmma/dense_tiles.cuh`. Kernels for groups do not read it."""
    m, n, k = problem.shapes[0]
    token_tiles, k_blocks = ceil_div(m, tile.block_m), ceil_div(k, tile.block_k(problem))
    tiles = token_tiles * ceil_div(n, tile.cluster_n(problem))
    is_small = problem.count == 1 and token_tiles <= _BAND and tiles <= _MOST_SMALL_TILES
    return Struct(
        tiles=tiles * is_small,
        token_tiles=_small_divisor(token_tiles),
        m=m,
        tile_tokens=tile.height(problem, m),
        k_blocks=k_blocks,
        k_blocks_per_cta=k_blocks if tile.overlaps else ceil_div(k_blocks, split),
    )


def _small_divisor(value: int) -> Struct:
    return Struct(value=value, reciprocal=ceil_div(1 << 16, value))


def _longest_first(problem: Problem, tile: TileConfig) -> list[int]:
    lengths = [tile.height(problem, m) * k for m, _, k in problem.shapes]
    return sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)


def _record(
    problem: Problem, tile: TileConfig, inputs: GroupInputs, staging_tokens: int, work_end: int
) -> Struct:
    index = inputs.position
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
        maps.append(_token_map(problem, tile, inputs, a_box_rows))
    if staging_tokens:
        out, out_bytes = operand(index, Field.OUT), WARPGROUP_ROWS // (1 + problem.dual) * 2
        maps.append(_row_windows(out, problem.batches * m, n * 2, staging_tokens, out_bytes))
    return Struct(
        maps=Array(maps),
        group=inputs.group,
        fp8_scales=inputs.fp8_scales,
        tokens=inputs.tokens,
        a_box_rows=a_box_rows,
        work_end=work_end,
        **nvfp4_members(problem),
    )


def _token_map(problem: Problem, tile: TileConfig, inputs: GroupInputs, box_rows: int) -> TensorMap:
    m, _, k = problem.shapes[inputs.position]
    matrix_rows, row_bytes, box_bytes = m, k * 2, 128
    if conversion := tile.prepass(problem):
        row_bytes = conversion.row_bytes(k)
    elif problem.a_format == "fp4":
        matrix_rows += problem.a_row_gap
        row_bytes, box_bytes = k // 2, tile.block_k(problem) // 2
    dims, strides = (row_bytes, m, problem.batches), (row_bytes, matrix_rows * row_bytes)
    return TensorMap(inputs.tokens, dims, strides, (box_bytes, box_rows, 1), box_bytes)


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
    defines: dict[str, int | str] = {
        **problem_defines(problem),
        "BLOCK_M": tile.block_m,
        "BLOCK_K": tile.block_k(problem),
        "NARROWEST_MMA": tile.widths(problem)[0],
        "WIDTH_STEP": WIDTH_STEP,
        "LOWEST_M": tile.heights(problem)[0],
        "ROW_WARPGROUPS": tile.row_warpgroups,
        "K_WARPGROUPS": tile.k_warpgroups,
        "OVERLAPS": int(tile.overlaps),
        "SPLIT_RUNS": tile.split_runs,
        "MMAS_PER_GROUP": mmas_per_group,
        "GROUPS_IN_FLIGHT": groups_in_flight,
        "PERMUTED": int(tile.is_permuted(problem)),
        "FUSED": int(tile.route == "fused"),
        "PREPASS": int(tile.has_prepass(problem)),
        "GATHERED": int(problem.a_gathered),
        "MMA_FORMAT": tile.mma_format(problem),
        "WHOLE_K_BLOCKS": int(all(k % tile.block_k(problem) == 0 for _, _, k in problem.shapes)),
        "WIDE_STORES": int(has_wide_stores(problem)),
        "STAGING_TOKENS": tile.staging_tokens(problem, target),
        "CAN_STREAM": int(problem.form == "dense" and tile.k_warpgroups == 1 and not tile.overlaps),
        "SFB_ATOM_ROWS": tile.atom_rows(problem),
        "MAX_STAGES": tile.stages(problem, target),
        "STAGE_BYTES": tile.stage_bytes(problem),
        "HEADER_BYTES": tile.header_bytes,
        "PRODUCER_REGISTERS": registers.producer,
        "CONSUMER_REGISTERS": registers.consumer,
    }
    return Source("wgmma/wgmma_gemm.cu", tuple(defines.items()))
