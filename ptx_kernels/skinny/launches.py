"""The launch of `csrc/skinny/skinny_gemm.cu` for a problem, a tile and a split of K."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import RESERVED_SMEM_BYTES, Target
from hybrid_fp4.ptx_kernels.groups import ProgramBuilder, group_struct, problem_defines
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct
from hybrid_fp4.ptx_kernels.skinny.tile import BLOCK_K, TileConfig


def describe(problem: Problem, target: Target, tile: TileConfig, split: int) -> Program:
    builder = ProgramBuilder(problem)
    records, tiles = [], 0
    for index, (m, _, _) in enumerate(problem.shapes):
        tiles += tile.schedule(problem).tiles(problem, index)
        group = group_struct(problem, index)
        records.append(Struct(group=group, a_matrix_rows=m + problem.a_row_gap, work_end=tiles))
    defines = problem_defines(problem) | {
        "BLOCK_M": tile.block_m,
        "STRIPS": tile.strips,
        "STAGES": tile.stages,
        "WHOLE_K_BLOCKS": int(all(k % BLOCK_K == 0 for _, _, k in problem.shapes)),
        "HEADER_BYTES": tile.header_bytes,
        "WARP_BYTES": tile.warp_bytes(problem),
        "REGISTERS": tile.registers(problem),
    }
    # No more CTAs may fit on an SM than its even share. Otherwise they would crowd onto the SMs
    # that the launch before frees first.
    share = ceil_div(tiles * split, target.sms)
    too_large_for_more = (target.smem_bytes + RESERVED_SMEM_BYTES) // (share + 1)
    smem_bytes = tile.smem_bytes(problem, split)
    if share < tile.ctas_per_sm(problem, target, split):
        smem_bytes = max(smem_bytes, too_large_for_more)
    gemm = Launch(
        Source("skinny/skinny_gemm.cu", tuple(defines.items())),
        blocks=tiles * split,
        threads=tile.warps * 32,
        params=builder.table(records),
        smem_bytes=smem_bytes,
        cluster=split,
        use_pdl=True,
        smem_carveout=100,
    )
    return builder.finish(gemm)
