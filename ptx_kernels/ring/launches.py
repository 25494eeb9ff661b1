"""The launches of one ring GEMM: the prepass, the GEMM, and stream-K's reduction."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_K
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels import prepass
from hybrid_fp4.ptx_kernels.constants import PANEL_TOKENS
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    atom_rows_spanned,
    has_wide_stores,
    problem_defines,
)
from hybrid_fp4.ptx_kernels.prepass import GroupInputs, Prepass
from hybrid_fp4.ptx_kernels.ring.tile import TileConfig
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct
from hybrid_fp4.ptx_kernels.stream_k import StreamK, describe_reduce, stream_last_wave


def describe(problem: Problem, target: Target, tile: TileConfig, streams: bool) -> Program:
    builder, conversion = ProgramBuilder(problem), tile.prepass(problem, target)
    work = [min(m, tile.block_m) * k for m, _, k in problem.shapes]
    longest_first = sorted(range(len(work)), key=work.__getitem__, reverse=True)
    groups = [prepass.reserve(conversion, problem, builder, index) for index in longest_first]
    launches = (
        [prepass.describe(conversion, problem, target, builder, groups)] if conversion else []
    )

    schedule = Schedule(tile.block_m, tile.block_n(problem))
    records, tiles = [], 0
    for inputs in groups:
        tiles += schedule.tiles(problem, inputs.position)
        records.append(_record(problem, conversion, inputs, tiles))

    m, _, k = problem.shapes[0]
    workers, plan = target.sms * tile.ctas_per_sm, StreamK()
    if streams:
        plan = stream_last_wave(tiles, ceil_div(k, tile.block_k(problem, target)), workers)
    # Partial sums take room only for the tokens that a tile really has.
    panels = ceil_div(ceil_div(m, ceil_div(m, tile.block_m)), PANEL_TOKENS)
    partials = builder.scratch.reserve(plan.slots * panels * PANEL_TOKENS * tile.weight_rows * 4)
    stream_k = Struct(partials=partials, **plan._asdict())
    gemm = Launch(
        _gemm_source(problem, target, tile),
        blocks=min(max(tiles, plan.workers), workers),
        threads=tile.warps * 32,
        params=Struct(table=builder.table(records), stream_k=stream_k, streamed_panels=panels),
        smem_bytes=tile.smem_bytes(problem, target),
        use_pdl=target.has_dependent_launch,
        smem_carveout=target.most_carveout,
    )
    launches.append(gemm)
    if plan.workers:
        streamed = schedule._replace(block_m=panels * PANEL_TOKENS)
        mma_format = tile.mma_format(problem, target)
        launches.append(describe_reduce(problem, target, streamed, groups[0], stream_k, mma_format))
    return builder.finish(*launches)


def _record(
    problem: Problem, conversion: Prepass | None, inputs: GroupInputs, work_end: int
) -> Struct:
    m, _, k = problem.shapes[inputs.position]
    own_row_bytes = k // 2 if problem.a_format == "fp4" else k * 2
    return Struct(
        group=inputs.group,
        fp8_scales=inputs.fp8_scales,
        tokens=inputs.tokens,
        token_row_bytes=conversion.row_bytes(k) if conversion else own_row_bytes,
        a_matrix_rows=m if conversion else m + problem.a_row_gap,
        work_end=work_end,
    )


def _gemm_source(problem: Problem, target: Target, tile: TileConfig) -> Source:
    widths = tile.widths(problem)
    defines: dict[str, int | str] = {
        **problem_defines(problem),
        "MMA_FORMAT": tile.mma_format(problem, target),
        "BLOCK_M": tile.block_m,
        "BLOCK_K": tile.block_k(problem, target),
        "NARROWEST_WIDTH": widths.start,
        "WIDTH_STEP": widths.step,
        "ROW_WARPS": tile.row_warps,
        "K_WARPS": tile.k_warps,
        "WARP_ROW_TILES": tile.warp_row_tiles,
        "CTAS_PER_SM": tile.ctas_per_sm,
        "STAGES": tile.stages(problem, target),
        "STAGE_BYTES": tile.stage_bytes(problem, target),
        "SFB_ATOM_ROWS": atom_rows_spanned(tile.block_n(problem)),
        "GATHERED": int(problem.a_gathered),
        "WHOLE_ATOMS": int(all(k % ATOM_K == 0 for _, _, k in problem.shapes)),
        "WIDE_STORES": int(has_wide_stores(problem)),
        "CAN_STREAM": int(problem.form == "dense"),
    }
    return Source("ring/ring_gemm.cu", tuple(defines.items()))
