"""The launch of `csrc/skinny/skinny_gemm.cu` for a problem, a tile and a split of K."""

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    problem_defines,
    single_tile_table,
    smem_against_crowding,
)
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.skinny.tile import BLOCK_K, TileConfig


def describe(problem: Problem, target: Target, tile: TileConfig, split: int) -> Program:
    builder = ProgramBuilder(problem)
    schedule, per_sm = tile.schedule(problem), tile.ctas_per_sm(problem, target, split)
    table, ctas = single_tile_table(problem, target, schedule, builder, per_sm * target.sms, split)
    defines = problem_defines(problem) | {
        "BLOCK_M": tile.block_m,
        "STRIPS": tile.strips,
        "STAGES": tile.stages,
        "WHOLE_K_BLOCKS": int(all(k % BLOCK_K == 0 for _, _, k in problem.shapes)),
        "HEADER_BYTES": tile.header_bytes,
        "WARP_BYTES": tile.warp_bytes(problem),
        "REGISTERS": tile.registers(problem),
    }
    smem_bytes = tile.smem_bytes(problem, split)
    # ptxas may stay so far below the limit of registers that an SM holds more than `per_sm` CTAs.
    if ctas <= per_sm * target.sms:
        smem_bytes = max(smem_bytes, smem_against_crowding(ctas, target))
    gemm = Launch(
        Source("skinny/skinny_gemm.cu", tuple(defines.items())),
        blocks=ctas,
        threads=tile.warps * 32,
        params=table,
        smem_bytes=smem_bytes,
        cluster=split,
        use_pdl=True,
        smem_carveout=100,
    )
    return builder.finish(gemm)
