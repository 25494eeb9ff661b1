"""The two launches of `csrc/moe_gemv/moe_gemv.cu`."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.formats import FLOAT_CODES
from hybrid_fp4.core.launch_args import operand
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import group_struct, problem_defines
from hybrid_fp4.ptx_kernels.moe_gemv.operands import ROUTER_WEIGHTS, Routing
from hybrid_fp4.ptx_kernels.moe_gemv.tile import TileConfig, token_bytes
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

_RUN_ROWS = 8


def describe(
    problem: MoeProblem, routing: Routing, tiles: tuple[TileConfig, TileConfig], target: Target
) -> Program:
    return Program(tuple(_launch(problem, routing, half, tiles[half], target) for half in (0, 1)))


def _launch(
    layer: MoeProblem, routing: Routing, half: int, tile: TileConfig, target: Target
) -> Launch:
    problem, picks_per_output = (layer.down, layer.top_k) if half else (layer.gate_up, 1)
    ((picks, n, k),) = problem.shapes
    defines: dict[str, int | str] = {
        **problem_defines(problem),
        "X_FORMAT": layer.gate_up.epilogue.out_format,
        "IS_DOWN": half,
        "RUNS": tile.runs,
        "DEPTH": tile.depth,
        "FL": tile.fl,
        "TRACE": tile.trace,
        "REGISTERS": tile.registers,
    }
    tiles = ceil_div(n, ATOM_ROWS) * ATOM_ROWS // _RUN_ROWS // tile.runs
    as_list = problem._replace(shapes=problem.shapes * 2)  # Each half has a group's words.
    return Launch(
        Source("moe_gemv/moe_gemv.cu", tuple(defines.items())),
        blocks=picks // picks_per_output * tiles,
        threads=picks_per_output * tile.k_warps * 32,
        params=Struct(
            group=group_struct(as_list, half),
            router_weights=ROUTER_WEIGHTS,
            router_format=FLOAT_CODES[routing.weights_format],
            has_wide_picks=int(routing.has_wide_picks),
            picks_per_input=1 if half else routing.picks_per_input,
            picks_per_output=picks_per_output,
            k_warps=tile.k_warps,
            mode=tile.mode,
            trace=operand(2, Field(1)),
        ),
        smem_bytes=max(token_bytes(picks_per_output, k), tile.pad),
        use_pdl=target.has_dependent_launch,
        smem_carveout=tile.carveout,
    )
