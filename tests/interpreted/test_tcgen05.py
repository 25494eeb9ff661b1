"""Every tcgen05 configuration, in every form, with no rule of the interpreter relaxed."""

import itertools
import random
import re

import pytest
import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.checking.cases import dense, experts, listed
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.plan import choose
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from hybrid_fp4.ptx_kernels.tcgen05.kernel import KERNELS, Tcgen05Kernel
from hybrid_fp4.ptx_kernels.tcgen05.tile import TileConfig
from tests.ptxsim import EARLY, LATE, Device, shuffled
from tests.support.gemm_checks import assert_right, assert_rows_may_move
from tests.support.interpreter import run, with_schedules
from tests.support.tcgen05_cases import (
    B200,
    CLAMPED,
    PAIR,
    SINGLE,
    SPLIT,
    SWAP,
    SWAP_SPLIT,
    every_configuration,
    small_target,
)

KINDS = SINGLE, PAIR, SPLIT, SWAP, SWAP_SPLIT
EVERY_INPUT = {"bias": True, "a_row_scales": True, "b_row_scales": True}


def check(kernel, case, schedule=LATE, target=None):
    target = target or small_target(kernel)
    assert kernel.declines(case.problem, target) is None
    groups = case.operands()
    run(Device(schedule), kernel, case.problem, target, groups)
    assert_right(case.problem, groups)
    for launch in kernel.program(case.problem, target).launches:
        log = compile_source(launch.source, target.capability).log
        assert re.search(r" 0 bytes stack frame, 0 bytes spill stores", log), log
    return groups


@pytest.mark.full_only
@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(every_configuration()))
def test_every_configuration(kernel, case, schedule):
    check(kernel, case, schedule)


_BAD_ENDS = [-5, 100, 60, 2**31 - 1, 130, 0]
_SPARSE_ENDS = [0] * 31 + [3] * 2 + [131] * 479 + [150]
_LONG_LIST = listed(*((1 + 3 * i, 72 - 8 * i, 32 + 32 * i) for i in range(9)))
_EDGES = [
    *((kernel, dense(1, 1, 32)) for kernel in KINDS),
    *((kernel, dense(130, 67, 96, 2, bias=True, a_row_gap=6)) for kernel in KINDS[:4]),
    (SINGLE, dense(128, 64, 2560)),
    (SINGLE, dense(1200, 72, 64)),
    (SINGLE, dense(129, 80, 64, 3, gate=CLAMPED, out_format="fp16", **EVERY_INPUT)),
    # Accumulators that overlap, in several rounds.
    (Tcgen05Kernel(TileConfig(128, 128)), dense(128, 640, 64, gate="relu", out_format="fp32")),
    (Tcgen05Kernel(TileConfig(128, 128, True)), dense(125, 520, 64, gate=CLAMPED, **EVERY_INPUT)),
    (PAIR, dense(256, 1280, 64)),
    # Rings that wrap in every CTA of a split, and several batches of gathered scales.
    (SPLIT, dense(3, 40, 256 * 4 * 8)),
    (SWAP_SPLIT, dense(3, 40, 256 * 3 * 11)),
    *((kernel, experts(200, 40, 64, _BAD_ENDS, **EVERY_INPUT)) for kernel in (SINGLE, PAIR, SWAP)),
    *((kernel, experts(140, 8, 32, [0, 0, 0], **EVERY_INPUT)) for kernel in (SINGLE, PAIR, SWAP)),
    *((kernel, experts(160, 8, 32, _SPARSE_ENDS, **EVERY_INPUT)) for kernel in (PAIR, SWAP)),
    (SPLIT, experts(6, 8, 32, [1, 2, 9, 3])),
    (SWAP_SPLIT, experts(135, 8, 32, [125, 130], **EVERY_INPUT)),
    *((kernel, _LONG_LIST) for kernel in (SINGLE, PAIR, SWAP)),
]


@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(_EDGES))
def test_edges(kernel, case, schedule):
    check(kernel, case, schedule, small_target(kernel, clusters=1 + (case.problem.form != "dense")))


@pytest.mark.parametrize("kernel", [PAIR, SWAP_SPLIT], ids=lambda kernel: kernel.name)
def test_sm_103_gives_the_bits_of_sm_100_under_any_schedule(kernel):
    case = dense(20, 72, 1056)
    runs = ("sm_100", EARLY), ("sm_103", LATE), ("sm_103", shuffled(3))
    first, *others = (
        check(kernel, case, schedule, small_target(kernel, arch=arch))[0].out
        for arch, schedule in runs
    )
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("kernel", KINDS, ids=lambda kernel: kernel.name)
def test_a_nan_scale_spoils_its_own_row_only(kernel):
    case = dense(3, 16, 96)
    (clean,) = check(kernel, case)
    (group,) = case.operands()
    second_row, last_scale = 16, 512 + 1
    group.a.scales.view(torch.uint8)[second_row + last_scale] = 0x7F
    run(Device(), kernel, case.problem, B200, [group])
    assert group.out[1].isnan().all()
    assert torch.equal(group.out[::2], clean.out[::2])


@pytest.mark.parametrize(
    ("kernel", "m"),
    [(Tcgen05Kernel(TileConfig(32, 128, True), 4), 32), (SWAP_SPLIT, 24), (SPLIT, 50)],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_tokens_bits_do_not_depend_on_its_row(kernel, m):
    """An MoE layer orders an expert's rows by atomics."""
    case = dense(m, 128, 1024, out_format="fp32")
    assert_rows_may_move(case, lambda groups: run(Device(), kernel, case.problem, B200, groups))


@pytest.mark.parametrize("kernel", [SINGLE, PAIR], ids=lambda kernel: kernel.name)
def test_the_grid_has_room_for_any_routing(kernel):
    """A split launch gives each cluster one tile, so its count must never fall short."""
    chance = random.Random(0)
    for _ in range(2000):
        m, count = chance.choice([1, 5, 129, 256, 700]), chance.randint(1, 6)
        cuts = [0, 1, 127, 128, 129, 255, 257, 385, chance.randint(0, m)]
        ends = sorted(min(chance.choice(cuts), m) for _ in range(count))
        runs = [(begin, end) for begin, end in itertools.pairwise([0, *ends, m]) if begin < end]
        needed = sum(ceil_div(end - begin // 128 * 128, kernel.tile.block_m) for begin, end in runs)
        program = kernel.program(experts(m, 8, 32, ends).problem, B200)
        assert program.launches[0].blocks >= needed * kernel.cluster


def preferred(case):
    return choose(case.problem, B200, "auto").kernel


@pytest.mark.parametrize("activation", [None, "silu"])
def test_large_products_take_a_pair(activation):
    assert preferred(dense(4096, 4096, 7168, gate=activation)).tile.cta_group == 2
    assert preferred(experts(16384, 4096, 7168, [0] * 8, gate=activation)).tile.cta_group == 2


@pytest.mark.parametrize("m", [1, 16, 17, 64])
@pytest.mark.parametrize(("n", "k"), [(7168, 16384), (4096, 4096), (2048, 7168), (14336, 4096)])
def test_few_tokens_are_swapped_and_fill_the_gpu(m, n, k):
    case = dense(m, n, k)
    kernel = preferred(case)
    assert kernel.tile.swap_ab
    assert B200.sms * 0.6 < kernel.program(case.problem, B200).launches[0].blocks <= B200.sms


@pytest.mark.parametrize("m", [8, 256, 2048, 8192])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_an_experts_tile_fits_its_share_of_the_rows(m, activation):
    tile = preferred(experts(m, 768, 2048, [0] * 128, gate=activation)).tile
    assert tile.swap_ab
    assert m / 128 <= tile.block_m <= max(16, 2 * m / 128)


@pytest.mark.parametrize(
    ("case", "arch", "reason"),
    [
        (dense(8, 8, 64), "sm_120", "needs sm_100"),
        (dense(8, 8, 48), "sm_100", "multiple of 32"),
        (dense(8, 8, 64, a_format="bf16"), "sm_100", "NVFP4 activations"),
    ],
)
def test_declines_with_a_reason(case, arch, reason):
    assert all(reason in kernel.declines(case.problem, ARCHITECTURES[arch]) for kernel in KERNELS)
