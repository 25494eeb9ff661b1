"""Every Hopper tile on one small case, and every path of the wgmma kernel on several.

They also run on real hardware, so this calibrates the model of TMA, mbarriers and clusters.
"""

import itertools

import pytest

from hybrid_fp4.core.checking.cases import (
    dense,
    experts,
    gathered_and_copied,
    gathering,
    listed,
)
from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.ptx_kernels.direct import kernel as direct
from hybrid_fp4.ptx_kernels.skinny import kernel as skinny
from hybrid_fp4.ptx_kernels.wgmma.kernel import TILES, WgmmaKernel
from hybrid_fp4.ptx_kernels.wgmma.tile import TileConfig
from tests.ptxsim import EARLY, LATE
from tests.support.gemm_checks import assert_right, assert_rows_may_move
from tests.support.interpreter import SMALL_HOPPER, device_for, run, with_schedules
from tests.support.ragged import PLAIN, every_width_and_height

EVERYTHING = {"bias": True, "b_row_scales": True}
CLAMPED = ClampedSwiGLU(0.7, 1.702, 1.0)

_CASES = [
    dense(5, 300, 288, activation="relu2", a_row_scales=True, **EVERYTHING),
    dense(70, 136, 160, gate="silu", a_format="bf16", out_format="fp16"),
    dense(9, 40, 1056, 2, a_format="bf16", out_format="fp32"),
    experts(40, 24, 160, [0, 9, 9, 33], gate=CLAMPED, a_format="fp16", **EVERYTHING),
    listed((1, 136, 32), (70, 8, 288)),
]


def check(kernel, case, schedule, sms=2):
    problem = case.problem._replace(allow_fp8=kernel.rounds_to_fp8)
    target, groups = SMALL_HOPPER._replace(sms=sms), case.operands()
    assert kernel.declines(problem, target) is None
    run(device_for(kernel, schedule), kernel, problem, target, groups)
    assert_right(problem, groups, kernel.rounds_to_fp8)


def with_cases_in_turn(kernels):
    cases = itertools.cycle(_CASES)
    for kernel in kernels:
        allowed = (case for case in cases if not kernel.declines(*with_fp8(case)))
        yield kernel, next(allowed)


def with_fp8(case):
    return case.problem._replace(allow_fp8=True), SMALL_HOPPER


_TILES_AND_CASES = list(
    with_cases_in_turn([*map(WgmmaKernel, TILES), *direct.KERNELS, *skinny.KERNELS])
)


@pytest.mark.full_only
@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(_TILES_AND_CASES))
def test_every_tile(kernel, case, schedule):
    check(kernel, case, schedule)


@pytest.mark.parametrize("tile", TILES, ids=lambda tile: WgmmaKernel(tile).name)
def test_every_tile_refills_its_stages(tile):
    """The check for a missing proxy fence sees only a stage that is used twice."""
    kernel = WgmmaKernel(tile)
    (case,) = (case for other, case in _TILES_AND_CASES if other == kernel)
    problem = with_fp8(case)[0]
    k = (tile.stages(problem, SMALL_HOPPER) + 1) * tile.block_k(problem) + 32
    shapes = tuple((m if case.ends else min(m, 9), min(n, 8), k) for m, n, _ in problem.shapes)
    check(kernel, case._replace(problem=problem._replace(shapes=shapes)), LATE)


def overlapping(*tile):
    return WgmmaKernel(TileConfig(*tile, overlaps=True), split=2)


NARROW, WIDE, DEEP = TileConfig(48, 64), TileConfig(256, 128), TileConfig(128, 64)
FUSED, FP8 = TileConfig(32, 128, "fused"), TileConfig(96, 128, "fp8")
_PATHS = [
    # Split-K, with a buffer of its own and over the stages, and with parts that get no K.
    (WgmmaKernel(NARROW, 3), dense(45, 72, 1056, a_format="bf16", **EVERYTHING)),
    (WgmmaKernel(DEEP), dense(100, 40, 1056, activation="gelu", a_row_scales=True)),
    (WgmmaKernel(TileConfig(96, 64)), dense(90, 40, 1056, gate="gelu", a_row_scales=True)),
    (WgmmaKernel(DEEP, 2), dense(128, 24, 128, a_format="fp16")),
    (WgmmaKernel(FUSED, 4), experts(37, 24, 288, [0, 2, 1, 35], a_row_scales=True, bias=True)),
    (WgmmaKernel(FP8, 2), listed((1, 136, 32), (70, 9, 1312), a_format="bf16")),
    # Runs of unequal length, four runs, an odd number of panels to swap, and runs past the tokens.
    (WgmmaKernel(TileConfig(40, 192, "fused"), 3), dense(39, 200, 416, a_format="bf16")),
    (WgmmaKernel(TileConfig(96, 192), 4), dense(90, 200, 544, a_row_scales=True)),
    (WgmmaKernel(TileConfig(56, 64), 6), dense(107, 72, 1056, a_format="fp16", out_format="fp32")),
    (WgmmaKernel(DEEP, 2), experts(150, 24, 544, [3, 40, 140], a_row_scales=True)),
    # Conversions that lag a turn behind, and producers whose turns run on into the next tile.
    (WgmmaKernel(TileConfig(24, 64, "fused"), 2), dense(23, 72, 3872, a_format="bf16")),
    (WgmmaKernel(FUSED), experts(60, 136, 672, [1, 18, 50], a_format="bf16")),
    # Overlapping tiles: the second past N, the shared rows cut by N, and a K of one block.
    (overlapping(32, 256, "fused"), dense(30, 520, 1312, a_format="bf16", **EVERYTHING)),
    (overlapping(96, 256, "fp8"), dense(100, 328, 416, gate="silu", a_row_scales=True)),
    (overlapping(64, 192), dense(9, 315, 96, 2, a_format="fp16", out_format="fp32")),
    # Four warpgroups with one MMA in each commit group.
    (overlapping(128, 256, "permuted"), dense(121, 232, 672, gate="silu", a_format="bf16")),
    # A whole band of tiles takes the short cut to its place, and one more tile does not.
    (WgmmaKernel(FUSED), dense(250, 136, 32, a_format="bf16")),
    (WgmmaKernel(FUSED), dense(270, 136, 32, a_format="bf16")),
    # TMA stores in several rounds, at the ends of matrices and of experts.
    (WgmmaKernel(WIDE), dense(270, 72, 96, 2, a_format="fp16", **EVERYTHING)),
    (WgmmaKernel(WIDE), dense(130, 40, 352, gate=CLAMPED, a_row_scales=True, **EVERYTHING)),
    (WgmmaKernel(TileConfig(256, 128, "fp8")), experts(300, 24, 96, [3, 3, 290], a_format="bf16")),
    (WgmmaKernel(TileConfig(160, 128)), experts(250, 72, 64, [-4, 171, 200], a_format="bf16")),
    (WgmmaKernel(TileConfig(96, 128), 2), dense(131, 72, 288, 2, gate="silu", a_format="bf16")),
    # Stream-K alone, after a whole wave, and with workers that have two parts.
    (WgmmaKernel(FUSED, streams=True), dense(24, 136, 1056, a_format="bf16", **EVERYTHING)),
    (WgmmaKernel(FP8, streams=True), dense(101, 136, 1056, 2, gate="silu", a_row_scales=True)),
    (WgmmaKernel(WIDE, streams=True), dense(9, 600, 416, a_format="fp16", out_format="fp32")),
    # Rows between the matrices of a stack, and a table in global memory.
    (WgmmaKernel(FUSED), dense(35, 16, 96, 2, a_row_gap=3)),
    (WgmmaKernel(FP8), dense(35, 16, 96, 2, a_row_gap=3)),
    (WgmmaKernel(FP8), listed(*((1 + 3 * i, 72 - 8 * i, 32 + 160 * i) for i in range(9)))),
]


@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(_PATHS))
def test_every_path(kernel, case, schedule):
    check(kernel, case, schedule, sms=5 if kernel.streams and case.problem.count > 1 else 3)


@pytest.mark.parametrize("tile", [TileConfig(64, 64), FUSED], ids=["swapped", "fused"])
def test_a_tokens_bits_do_not_depend_on_its_row(tile):
    """An MoE layer orders an expert's rows by atomics, and rows' sums meet in different CTAs."""
    kernel, target = WgmmaKernel(tile, 4), SMALL_HOPPER
    case = experts(tile.block_m, 64, 768, [tile.block_m], a_format="bf16", out_format="fp32")
    assert_rows_may_move(
        case, lambda groups: run(device_for(kernel), kernel, case.problem, target, groups)
    )


def test_the_short_cut_divides_exactly():
    kernel, target = WgmmaKernel(FUSED), SMALL_HOPPER
    for token_tiles in range(1, 10):
        for columns in (8192 // token_tiles, 8192 // token_tiles + 1):
            problem = dense(32 * token_tiles, 128 * columns, 32).problem
            grid = kernel.program(problem, target).launches[0].params.fields["grid"].fields
            reciprocal = grid["token_tiles"].fields["reciprocal"]
            assert bool(grid["tiles"]) == (token_tiles <= 8 and token_tiles * columns <= 8192)
            assert all(i * reciprocal >> 16 == i // token_tiles for i in range(grid["tiles"]))


@pytest.mark.parametrize(
    ("kernel", "schedule"),
    [(WgmmaKernel(TileConfig(128, 192)), LATE), (WgmmaKernel(FP8), EARLY)],
    ids=["exact", "fp8"],
)
def test_every_width_and_every_height(kernel, schedule):
    for case, sms in every_width_and_height(kernel, m=260, n=8, forms=[PLAIN]):
        check(kernel, case, schedule, sms)


@pytest.mark.parametrize(
    ("sms", "heights"),
    [(2, [128, 128]), (3, [96, 96, 64]), (4, [64] * 4), (9, [64] * 4)],
)
def test_few_experts_get_the_lowest_tiles_that_add_no_wave(sms, heights):
    kernel, case = WgmmaKernel(TileConfig(128, 192)), experts(256, 8, ends=[256], **PLAIN)
    device, (group,) = device_for(kernel), case.operands()
    run(device, kernel, case.problem, SMALL_HOPPER._replace(sms=sms), [group])
    assert_right(case.problem, [group])
    writer_of_row = device.writers_of(group.out).reshape(256, -1)[:, 0]
    assert [len(list(rows)) for _, rows in itertools.groupby(writer_of_row)] == heights


_GATHERS = [
    # A ring that wraps, and tokens that are not permuted.
    (WgmmaKernel(TileConfig(96, 128)), experts(41, 24, 1056, [0, 9, 33], a_format="bf16")),
    (WgmmaKernel(WIDE), experts(150, 24, 160, [0, 9, 140], a_format="fp16")),
    # NVFP4 tokens, whose global scales are gathered too.
    (WgmmaKernel(TileConfig(80, 192)), experts(400, 8, 96, [0, 90], a_row_scales=True)),
    (WgmmaKernel(FP8), experts(41, 24, 96, [0, 9, 33], a_row_scales=True)),
    (WgmmaKernel(TileConfig(96, 128)), experts(41, 24, 96, [0, 9, 33])),
    # Warpgroups and CTAs that split K, and several tiles of one expert.
    (WgmmaKernel(NARROW, 2), experts(101, 24, 416, [70, 99], gate="silu", a_format="bf16")),
    (WgmmaKernel(FP8, 2), experts(41, 24, 1056, [0, 9, 33], a_format="fp16")),
    (WgmmaKernel(TileConfig(160, 192, "fp8")), experts(310, 8, 288, [9, 300], a_format="bf16")),
]


@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(_GATHERS))
def test_tokens_are_gathered(kernel, case, schedule):
    case = gathering(case, kernel)
    gathered, copied = gathered_and_copied(case)
    run(device_for(kernel, schedule), kernel, case.problem, SMALL_HOPPER, [gathered])
    assert_right(case.problem, [copied], kernel.rounds_to_fp8)
