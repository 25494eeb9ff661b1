"""The launch of `csrc/direct/direct_gemm.cu` for a problem and a tile."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import RESERVED_SMEM_BYTES, Target
from hybrid_fp4.ptx_kernels.direct.tile import BLOCK_K, TileConfig
from hybrid_fp4.ptx_kernels.groups import ProgramBuilder, problem_defines, single_tile_table
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source


def describe(problem: Problem, target: Target, tile: TileConfig) -> Program:
    builder = ProgramBuilder(problem)
    schedule = Schedule(tile.block_m, tile.block_n(problem), n_alignment=ATOM_ROWS)
    # The kernel prefetches its first turn along K itself, which is enough where K has only two.
    is_long = problem.shapes[0][2] > 2 * tile.warps * BLOCK_K
    prefetching = tile.ctas_per_sm(target) * target.sms if is_long else 0
    table, tiles = single_tile_table(problem, target, schedule, builder, prefetching)
    smem_bytes = tile.warps * tile.block_m * (tile.weight_rows + 4) * 4
    defines = problem_defines(problem) | {
        "BLOCK_M": tile.block_m,
        "COMBS": tile.combs,
        "WARPS": tile.warps,
        "CTAS_PER_SM": tile.ctas_per_sm(target),
        "LOADS_AHEAD": int(tile.loads_ahead(target)),
        "WHOLE_K_BLOCKS": int(all(k % BLOCK_K == 0 for _, _, k in problem.shapes)),
        "SMEM_BYTES": smem_bytes,
    }
    # The tokens need L1. Asking for only as much smem as an even spread of the CTAs takes also
    # keeps them from crowding onto the SMs that the launch before frees first.
    resident = min(tile.ctas_per_sm(target), ceil_div(tiles, target.sms))
    needed_bytes = resident * (smem_bytes + RESERVED_SMEM_BYTES)
    gemm = Launch(
        Source("direct/direct_gemm.cu", tuple(defines.items())),
        blocks=tiles,
        threads=tile.warps * 32,
        params=table,
        smem_bytes=smem_bytes,
        use_pdl=target.has_dependent_launch,
        smem_carveout=target.carveout_for(needed_bytes),
    )
    return builder.finish(gemm)
