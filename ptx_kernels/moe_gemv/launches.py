"""The two launches of `csrc/moe_gemv/moe_gemv.cu`."""

from hybrid_fp4.core.formats import FLOAT_CODES
from hybrid_fp4.core.problem import MoeProblem
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import group_struct, problem_defines
from hybrid_fp4.ptx_kernels.moe_gemv.operands import ROUTER_WEIGHTS, Routing
from hybrid_fp4.ptx_kernels.moe_gemv.tile import TileConfig, token_bytes
from hybrid_fp4.ptx_kernels.quantizer import INPUT_SCALES
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words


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
        "REGISTERS": tile.registers(layer, problem),
    }
    as_list = problem._replace(shapes=problem.shapes * 2)  # Each half has a group's words.
    first_scale_word = ROUTER_WEIGHTS.position + 1 + half * len(INPUT_SCALES)
    return Launch(
        Source("moe_gemv/moe_gemv.cu", tuple(defines.items())),
        blocks=tile.ctas(picks // picks_per_output, n),
        threads=picks_per_output * tile.k_warps * 32,
        params=Struct(
            group=group_struct(as_list, half),
            input_scales=Struct(Words(first_scale_word, INPUT_SCALES)),
            router_weights=ROUTER_WEIGHTS,
            router_format=FLOAT_CODES[routing.weights_format],
            has_wide_picks=int(routing.has_wide_picks),
            picks_per_input=1 if half else routing.picks_per_input,
            picks_per_output=picks_per_output,
            k_warps=tile.k_warps,
            output_rows=picks // picks_per_output,
        ),
        smem_bytes=token_bytes(picks_per_output, k),
        use_pdl=target.has_dependent_launch,
        smem_carveout=_carveout(layer, target),
    )


def _carveout(layer: MoeProblem, target: Target) -> int:
    """The same for both halves, since an SM cannot change it while the first half is running."""
    first = token_bytes(1, layer.gate_up.shapes[0][2])
    second = token_bytes(layer.top_k, layer.down.shapes[0][2])
    return min(target.carveout_for(4 * first + 2 * second + (16 << 10)), target.most_carveout)
