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

_SMALL_CARVEOUTS = 32 << 10, 64 << 10


def describe(
    problem: MoeProblem, routing: Routing, tiles: tuple[TileConfig, TileConfig], target: Target
) -> Program:
    return Program(tuple(_launch(problem, routing, half, tiles, target) for half in (0, 1)))


def _launch(
    layer: MoeProblem,
    routing: Routing,
    half: int,
    tiles: tuple[TileConfig, TileConfig],
    target: Target,
) -> Launch:
    problem, picks_per_output = (layer.down, layer.top_k) if half else (layer.gate_up, 1)
    tile, ((picks, n, _),) = tiles[half], problem.shapes
    defines: dict[str, int | str] = {
        **problem_defines(problem),
        "X_FORMAT": layer.gate_up.epilogue.out_format,
        "IS_DOWN": half,
        "RUNS": tile.runs,
        "DEPTH": tile.depth,
        "REGISTERS": tile.registers(layer, problem),
    }
    smem_bytes, carveout = _smem_and_carveout(layer, tiles[1], target)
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
        smem_bytes=smem_bytes[half],
        use_pdl=target.has_dependent_launch,
        smem_carveout=carveout,
    )


def _smem_and_carveout(
    layer: MoeProblem, down: TileConfig, target: Target
) -> tuple[tuple[int, int], int]:
    """Each half's smem, and one carve-out, since an SM cannot change it while the first half runs.

    The launch before the layer may keep the first half off an SM. Four CTAs of the second would
    then go there, and the layer would take a third longer. So where there is an SM for each of
    those, it asks for half of the carve-out. With what the driver adds, two then do not fit.
    """
    ((picks, n, k),) = layer.down.shapes
    first, second = token_bytes(1, layer.gate_up.shapes[0][2]), token_bytes(layer.top_k, k)
    needed = 4 * first + 2 * second + (16 << 10)
    if target.has_dependent_launch and down.ctas(picks // layer.top_k, n) <= target.sms:
        for size in _SMALL_CARVEOUTS:
            if needed <= size:
                # The percentage is rounded down, since the driver rounds it up to such a size.
                return (first, size // 2), target.carveout_for(size) - 1
    return (first, second), min(target.carveout_for(needed), target.most_carveout)
