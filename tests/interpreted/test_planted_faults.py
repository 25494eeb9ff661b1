"""Each test plants one fault in the shipped PTX, and the interpreter must catch it."""

import itertools

import pytest

from hybrid_fp4.core.checking.cases import (
    dense,
    experts,
    gathered_and_copied,
    listed,
)
from hybrid_fp4.ptx_kernels.wgmma.kernel import WgmmaKernel
from hybrid_fp4.ptx_kernels.wgmma.tile import TileConfig
from tests.ptxsim import EARLY, LATE, Device, Fault, Rule, shuffled
from tests.ptxsim.decoding import RESERVED_SHARED_BYTES
from tests.support.gemm_checks import assert_right
from tests.support.interpreter import SMALL_HOPPER, run, unedited
from tests.support.ptx_edits import alter, drop, substitute
from tests.support.tcgen05_cases import (
    PAIR,
    SINGLE,
    SPLIT,
    SWAP,
    SWAP_SPLIT,
    every_configuration,
    small_target,
)

WRONG_NUMBERS = "wrong numbers"


def skip_waits(kernel, role):
    """Waits pass at once on the barriers of one role, laid out as in `tcgen05/layout.cuh`."""
    (launch,) = kernel.program(dense(1, 1, 32).problem, small_target(kernel)).launches
    stages = dict(launch.source.defines)["STAGES"]
    end = RESERVED_SHARED_BYTES + launch.smem_bytes - 8
    roles = {"partials_full": 4, "tmem_empty": 2, "tmem_full": 2, "empty": stages, "full": stages}
    for name, count in roles.items():
        end -= 8 * count
        if name == role:
            break
    return substitute(
        r"mbarrier.try_wait\S* (\w+), \[(%\w+)\]",
        rf"{{ .reg .b32 %at; and.b32 %at, \2, 0xFFFFFF; sub.u32 %at, %at, {end};"
        rf" setp.lt.u32 \1, %at, {8 * count}; }} @!\1 \g<0>",
    )


# Three tiles on one block or pair, a ring that wraps, and padded scales.
_ON_SINGLE = SINGLE, dense(40, 192, 800)
_ON_PAIR = PAIR, dense(160, 768, 544)
_ON_SPLIT = SPLIT, dense(8, 16, 1024)
_ON_ONE_PAIR_TILE = PAIR, dense(160, 16, 64)
_ON_DUAL = SINGLE, dense(8, 16, 64, gate="silu")
# An expert across two atoms of scales, a tile with fewer tokens, a ring that wraps, and padding.
_ON_SWAP = SWAP, experts(150, 16, 1056, [0, 10, 74, 138], a_row_scales=True)
_ON_SWAP_SPLIT = SWAP_SPLIT, dense(9, 128, 768)
_WITH_TABLE = SINGLE, listed(*[(1, 8, 32)] * 9)
# Whole tiles, so that no read is past an edge.
_ON_WGMMA = WgmmaKernel(TileConfig(32, 128, "fused"), split=2), dense(32, 128, 512, a_format="bf16")
# Rings that wrap, on each kind of MMA.
_ON_MMA_SYNC_RING = WgmmaKernel(TileConfig(8, 128, "fused")), dense(8, 128, 1664, a_format="bf16")
_ON_WGMMA_RING = WgmmaKernel(TileConfig(32, 64)), dense(32, 64, 1664, a_format="bf16")
# An fp32 output is stored without TMA, so it needs no proxy fence of its own.
_ON_GATHER = (
    WgmmaKernel(TileConfig(96, 128)),
    experts(96, 128, 256, [96], a_format="bf16", out_format="fp32", a_picks=3),
)
_MMA, _EXPECT = "tcgen05.mma", "mbarrier.arrive.expect_tx"
_UNMASKED = substitute(r"(selp.b32\s+%r\d+), 65535,", r"\1, -1,")

MUTANTS = {
    "64-byte swizzle": (_ON_SINGLE, alter(_MMA, 1, "xor.b64", 6 << 61), Rule.ALIGNMENT),
    "no swizzle": (_ON_SINGLE, alter(_MMA, 1, "xor.b64", 2 << 61), WRONG_NUMBERS),
    "other slice of K": (_ON_SINGLE, alter(_MMA, 2, "xor.b64", 2), WRONG_NUMBERS),
    "no version bit": (_ON_SINGLE, alter(_MMA, 2, "xor.b64", 1 << 46), Rule.ILLEGAL),
    "wrong scale type": (_ON_SINGLE, alter(_MMA, 3, "xor.b32", 1 << 23), Rule.ILLEGAL),
    "narrower MMA": (_ON_SINGLE, alter(_MMA, 3, "sub.u32", 1 << 17), Rule.UNINITIALIZED),
    "token scale column": (_ON_SINGLE, alter(_MMA, 4, "xor.b32", 8), WRONG_NUMBERS),
    "weight scale column": (_ON_SINGLE, alter(_MMA, 5, "xor.b32", 2), WRONG_NUMBERS),
    "odd scale column": (_ON_SINGLE, alter(_MMA, 5, "add.u32", 1), Rule.ALIGNMENT),
    "other atom": (_ON_SINGLE, alter("tcgen05.cp", 1, "xor.b64", 32), WRONG_NUMBERS),
    "scales left unmasked": (_ON_SINGLE, _UNMASKED, WRONG_NUMBERS),
    "too many bytes": (_ON_SINGLE, alter(_EXPECT, 1, "add.u32", 16), Rule.DEADLOCK),
    "too few bytes": (_ON_SINGLE, alter(_EXPECT, 1, "sub.u32", 8192), Rule.MISSING_WAIT),
    "other phase": (_ON_SINGLE, alter("mbarrier.try_wait", 1, "xor.b32", 1), Rule.UNINITIALIZED),
    "commit to one block": (_ON_PAIR, alter("tcgen05.commit", 1, "and.b16", 1), Rule.DEADLOCK),
    "no commit": (_ON_SINGLE, drop("tcgen05.commit"), Rule.DEADLOCK),
    "no wait for a full stage": (_ON_SINGLE, skip_waits(SINGLE, "full"), Rule.UNINITIALIZED),
    "no wait for an empty stage": (_ON_SINGLE, skip_waits(SINGLE, "empty"), Rule.IN_USE),
    "no wait for the sums": (_ON_SINGLE, skip_waits(SINGLE, "tmem_full"), Rule.UNINITIALIZED),
    "no wait for the drain": (_ON_SINGLE, skip_waits(SINGLE, "tmem_empty"), Rule.IN_USE),
    "no wait for common columns": (_ON_PAIR, skip_waits(PAIR, "tmem_empty"), Rule.IN_USE),
    "no wait for loads": (_ON_SINGLE, drop("tcgen05.wait::ld"), Rule.IN_USE),
    "no fence before": (_ON_SINGLE, drop("tcgen05.fence::before"), Rule.IN_USE),
    "no fence after": (_ON_SINGLE, drop("tcgen05.fence::after"), Rule.THREAD_FENCE),
    "no proxy fence": (_ON_SINGLE, drop("fence.proxy.async"), Rule.PROXY_FENCE),
    "no cluster fence": (_ON_PAIR, drop("fence.acq_rel.cluster"), Rule.MISSING_WAIT),
    "no fence after init": (_ON_PAIR, drop("fence.mbarrier_init"), Rule.MISSING_WAIT),
    "no block barrier": (_ON_SINGLE, drop("bar.sync"), Rule.UNINITIALIZED),
    "no barrier before freeing": (
        _ON_ONE_PAIR_TILE,
        substitute(r"(?s)(barrier.cluster.arrive.*)barrier.cluster.arrive.*?wait.aligned;", r"\1"),
        Rule.TMEM_FREED_IN_USE,
    ),
    "no wait for the peer's arrivals": (
        _ON_ONE_PAIR_TILE,
        skip_waits(PAIR, "tmem_empty"),
        Rule.EXITED,
    ),
    "nothing collected": (_ON_DUAL, substitute(".collector::a::fill", ""), Rule.ILLEGAL),
    "no wait for partial sums": (
        _ON_SPLIT,
        skip_waits(SPLIT, "partials_full"),
        Rule.UNINITIALIZED,
    ),
    "sums sent before the owner runs": (_ON_SPLIT, drop("barrier.cluster"), Rule.MISSING_WAIT),
    "swap: sums of another lane": (
        _ON_SWAP_SPLIT,
        alter("st.async", 0, "xor.b32", 16),
        WRONG_NUMBERS,
    ),
    "swap: sums not sent": (_ON_SWAP_SPLIT, drop("st.async"), Rule.DEADLOCK),
    "swap: scales of another token": (
        _ON_SWAP,
        alter("st.shared.v4", 0, "xor.b32", 16),
        WRONG_NUMBERS,
    ),
    "swap: scales of the other MMA": (_ON_SWAP, alter(_MMA, 5, "xor.b32", 2), WRONG_NUMBERS),
    "swap: scales left unmasked": (_ON_SWAP, _UNMASKED, WRONG_NUMBERS),
    "swap: more tokens than loaded": (
        _ON_SWAP,
        alter(_MMA, 3, "add.u32", 1 << 17),
        Rule.UNINITIALIZED,
    ),
    "swap: no proxy fence": (_ON_SWAP_SPLIT, drop("fence.proxy.async"), Rule.PROXY_FENCE),
    "swap: scales not awaited": (
        _ON_SWAP_SPLIT,
        substitute(r"mbarrier.arrive.shared::cta", "mbarrier.arrive.relaxed.cta.shared::cta"),
        Rule.MISSING_WAIT,
    ),
    "swap: no wait for an empty stage": (_ON_SWAP, skip_waits(SWAP, "empty"), Rule.IN_USE),
    "swap: no wait for the drain": (_ON_SWAP, skip_waits(SWAP, "tmem_empty"), Rule.IN_USE),
    "swap: no wait for the launch before": (
        _ON_SWAP_SPLIT,
        drop("griddepcontrol.wait"),
        Rule.MISSING_WAIT,
    ),
    "maps not acquired": (_WITH_TABLE, drop("fence.proxy.tensormap"), Rule.PROXY_FENCE),
    "no wait for the table": (_WITH_TABLE, drop("griddepcontrol.wait"), Rule.MISSING_WAIT),
    "no wait for the launch before": (_ON_SINGLE, drop("griddepcontrol.wait"), Rule.MISSING_WAIT),
    "half the columns": (_ON_SINGLE, alter("tcgen05.alloc", 1, "shr.u32", 1), Rule.BOUNDS),
    "never freed": (_ON_SINGLE, drop("tcgen05.dealloc"), Rule.TMEM_ALLOCATION),
    "another warp's lanes": (
        _ON_SINGLE,
        alter("tcgen05.ld", -1, "xor.b32", 32 << 16),
        Rule.TMEM_LANES,
    ),
    "misplaced tiles": (
        _ON_SINGLE,
        substitute(
            r"\.extern \.shared \.align 1024", ".shared .b8 pad[128]; .extern .shared .align 128"
        ),
        Rule.ALIGNMENT,
    ),
    "store past the end": (_ON_SINGLE, alter("st.global.v8", 0, "add.u64", 32), Rule.BOUNDS),
    "wgmma: no wait for the launch before": (
        _ON_WGMMA,
        drop("griddepcontrol.wait"),
        Rule.MISSING_WAIT,
    ),
    "wgmma: no proxy fence": (_ON_WGMMA, drop("fence.proxy.async"), Rule.PROXY_FENCE),
    "mma.sync: a stage released under its loads": (
        _ON_MMA_SYNC_RING,
        # Only the consumers' fence follows an ldmatrix. The converter's stays.
        substitute(r"(?s)(ldmatrix.*?)fence.proxy.async[^;]*;", r"\1"),
        Rule.UNFENCED_REFILL,
    ),
    "wgmma: a stage released under its loads": (
        _ON_WGMMA_RING,
        # The MMAs then prove nothing about the loads, since their weights no longer come from them.
        substitute(r"(wgmma.mma_async[^}]*\}, )\{[^}]*\}", r"\1{0, 0, 0, 0}"),
        Rule.UNFENCED_REFILL,
    ),
    "wgmma: a stage released under its MMAs": (
        _ON_WGMMA_RING,
        substitute(r"wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group.sync.aligned 2;"),
        Rule.IN_USE,
    ),
    "wgmma: an aligned barrier in several places": (
        _ON_WGMMA,
        substitute(r"barrier\.sync", "bar.sync"),
        Rule.ILLEGAL,
    ),
    "wgmma: no cluster barrier": (_ON_WGMMA, drop("barrier.cluster"), Rule.MISSING_WAIT),
    "wgmma: sums not sent": (_ON_WGMMA, drop("st.async"), Rule.DEADLOCK),
    "no wait for the prepass": (_ON_GATHER, drop("griddepcontrol.wait"), Rule.MISSING_WAIT),
    "a prepass that triggers before it waits": (
        _ON_GATHER,
        substitute("griddepcontrol.wait;", r"griddepcontrol.launch_dependents; \g<0>", "prepass"),
        Rule.MISSING_WAIT,
    ),
    "a GEMM that triggers before it waits": (
        _ON_WGMMA,
        substitute("griddepcontrol.wait;", r"griddepcontrol.launch_dependents; \g<0>"),
        Rule.EARLY_TRIGGER,
    ),
    "gather: no proxy fence": (_ON_GATHER, drop("fence.proxy.async"), Rule.PROXY_FENCE),
    "gather: copies not awaited": (
        _ON_GATHER,
        substitute(r"cp.async.mbarrier.arrive.noinc(\S+) ", r"mbarrier.arrive\1 _, "),
        Rule.MISSING_WAIT,
    ),
    "gather: tokens of another row": (
        _ON_GATHER,
        alter("cp.async.cg", 0, "xor.b32", 128),
        WRONG_NUMBERS,
    ),
}


def findings(kernel, case, edit, schedule=LATE):
    """All that a run shows, going on past each breach for as long as it can."""
    device = Device(schedule, tolerate=Rule)
    if case.problem.a_picks:
        groups, for_reference = ([group] for group in gathered_and_copied(case))
    else:
        groups = for_reference = case.operands()
    target = SMALL_HOPPER if isinstance(kernel, WgmmaKernel) else small_target(kernel)
    try:
        run(device, kernel, case.problem, target, groups, edit)
        assert_right(case.problem, for_reference)
    except Fault as fault:
        return {*device.findings, fault.rule}
    except AssertionError:
        return {*device.findings, WRONG_NUMBERS}
    return set(device.findings)


@pytest.mark.parametrize(
    "subject",
    dict.fromkeys(subject for subject, _, _ in MUTANTS.values()),
    ids=lambda subject: f"{subject[0].name}-{subject[1]}",
)
def test_the_originals_pass(subject):
    assert not findings(*subject, unedited)


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught(name):
    subject, edit, expected = MUTANTS[name]
    # Which rule a race breaks depends on which side runs first, but every schedule must object.
    for schedule in (LATE, EARLY, shuffled(0), shuffled(1)):
        found = findings(*subject, edit, schedule)
        assert found
        if expected in found:
            return
    pytest.fail(f"no schedule showed {expected}")


def one_for_each_kernel():
    """These faults end a run early, so each costs little more than its compilation."""
    names = itertools.cycle(["no fence after", "odd scale column", "no wait for the launch before"])
    cases = dict(every_configuration())
    return [
        pytest.param(kernel, case, name, id=f"{kernel.name}-{name}")
        for (kernel, case), name in zip(cases.items(), names, strict=False)
    ]


@pytest.mark.parametrize(("kernel", "case", "name"), one_for_each_kernel())
def test_every_configuration_has_a_mutant_that_is_caught(kernel, case, name):
    _, edit, expected = MUTANTS[name]
    with pytest.raises(Fault) as caught:
        run(Device(EARLY), kernel, case.problem, small_target(kernel), case.operands(), edit)
    # With no wait, the trigger may come before the first load does.
    assert caught.value.rule in (expected, Rule.EARLY_TRIGGER)
