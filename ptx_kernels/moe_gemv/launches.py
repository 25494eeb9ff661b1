"""The two launches of `csrc/moe_gemv/moe_gemv.cu`."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.formats import FLOAT_CODES
from hybrid_fp4.core.launch_args import operand
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import group_struct, problem_defines
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

BLOCK_K = 128
MOST_WARPS = 16
_RUN_ROWS = 8


class TileConfig(NamedTuple):
    runs: int
    """Sets of 8 weight rows, in each matrix."""
    depth: int
    """Blocks of K whose loads are in flight."""
    k_warps: int
    """Warps that split the K of one pick."""
    mode: int = 0
    registers: int = 128
    carveout: int | None = None


class Routing(NamedTuple):
    """What the kernels must know of the router's tensors."""

    has_wide_picks: bool
    weights_format: str
    picks_per_input: int
    """`top_k`, or 1 if each pick has a row of `x` to itself."""


def describe(
    problem: MoeProblem, routing: Routing, tiles: tuple[TileConfig, TileConfig], target: Target
) -> Program:
    """Its words are those of a list of two groups, then the address of the router's weights."""
    return Program(tuple(_launch(problem, routing, half, tiles[half], target) for half in (0, 1)))


def token_bytes(picks: int, k: int) -> int:
    return picks * round_up(k, BLOCK_K) * 2


def _launch(
    layer: MoeProblem, routing: Routing, half: int, tile: TileConfig, target: Target
) -> Launch:
    problem, picks_per_output = (layer.down, layer.top_k) if half else (layer.gate_up, 1)
    ((picks, n, k),) = problem.shapes
    defines = problem_defines(problem) | {
        "X_FORMAT": layer.gate_up.epilogue.out_format,
        "IS_DOWN": half,
        "RUNS": tile.runs,
        "DEPTH": tile.depth,
        "REGISTERS": tile.registers,
    }
    tiles = ceil_div(n, ATOM_ROWS) * ATOM_ROWS // _RUN_ROWS // tile.runs
    return Launch(
        Source("moe_gemv/moe_gemv.cu", tuple(defines.items())),
        blocks=picks // picks_per_output * tiles,
        threads=picks_per_output * tile.k_warps * 32,
        params=Struct(
            group=group_struct(problem._replace(shapes=problem.shapes * 2), half),
            router_weights=operand(2, Field(0)),
            router_format=FLOAT_CODES[routing.weights_format],
            has_wide_picks=int(routing.has_wide_picks),
            picks_per_input=1 if half else routing.picks_per_input,
            picks_per_output=picks_per_output,
            k_warps=tile.k_warps,
            mode=tile.mode,
        ),
        smem_bytes=token_bytes(picks_per_output, k),
        use_pdl=target.has_dependent_launch,
        smem_carveout=tile.carveout,
    )
