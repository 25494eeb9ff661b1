"""The ring kernels' three main loops, on ragged shapes and under adverse schedules."""

import re

import pytest

from hybrid_fp4.core.checking.cases import dense, experts, listed, operands_and_reference
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.registry import kernels_by_name
from tests.ptxsim import EARLY, LATE, Device, Fault, shuffled
from tests.support.gemm_checks import assert_every_weight_is_exact, assert_right
from tests.support.interpreter import run, unedited
from tests.support.ptx_edits import drop, substitute

_SCALED = {"bias": True, "a_row_scales": True, "b_row_scales": True}
_WRAPS = dense(21, 40, 1824, a_format="bf16")
_CASES = [
    # The 16-bit loop: tiles that start inside an atom, and a K that ends inside one.
    ("sm_80", "ring_32x48_w12", dense(35, 150, 1056, gate="silu", a_format="bf16", bias=True)),
    ("sm_86", "ring_40x256_w16_streamk", dense(27, 264, 800, a_format="fp16", out_format="fp32")),
    ("sm_89", "ring_128x256_w8", dense(100, 72, 288, **_SCALED)),
    ("sm_89", "ring_48x128_w4", experts(70, 72, 288, (0, 9, 60), a_format="bf16", a_picks=2)),
    ("sm_100", "ring_16x32_w8", listed((3, 40, 96), (20, 9, 32), a_format="fp16")),
    # The block-scaled loop. An expert's tokens start anywhere in an atom of scales.
    ("sm_120", "ring_128x256_w8", dense(140, 72, 416, 2, **_SCALED)),
    ("sm_120", "ring_32x128_w8_streamk", dense(21, 136, 1312, gate="silu")),
    ("sm_121", "ring_32x128_w4", experts(150, 72, 416, (0, 9, 9, 140), gate="gelu", **_SCALED)),
    ("sm_120", "ring_16x32_w8", experts(40, 56, 608, (3, 30), a_picks=3, a_row_scales=True)),
    # The FP8 loop, on the plain MMA and on the block-scaled one.
    ("sm_89", "ring_64x128_w8_fp8", dense(40, 72, 416, a_format="bf16", allow_fp8=True)),
    (
        "sm_120",
        "ring_96x256_w8_fp8",
        dense(70, 72, 288, gate="silu", a_format="fp16", allow_fp8=True),
    ),
]


def check(arch, name, case, schedule=LATE, edit=unedited):
    target = ARCHITECTURES[arch]._replace(sms=3)
    kernel = kernels_by_name(target)[name]
    assert kernel.declines(case.problem, target) is None
    groups, for_reference = operands_and_reference(case)
    run(Device(schedule), kernel, case.problem, target, groups, edit)
    assert_right(case.problem, for_reference, kernel.rounds_to_fp8)


@pytest.mark.parametrize(("arch", "name", "case"), _CASES, ids=str)
def test_the_result_is_right(arch, name, case):
    check(arch, name, case)


@pytest.mark.parametrize("schedule", [EARLY, shuffled(1)], ids=str)
@pytest.mark.parametrize(("arch", "name", "case"), _CASES[1::4], ids=str)
def test_the_schedule_does_not_matter(arch, name, case, schedule):
    check(arch, name, case, schedule)


@pytest.mark.parametrize(
    ("arch", "name", "options"),
    [
        ("sm_80", "ring_32x128_w8_streamk", {"a_format": "bf16"}),
        ("sm_89", "ring_32x128_w8_streamk", {}),
        ("sm_121", "ring_32x128_w8_streamk", {}),
        ("sm_120", "ring_32x128_w8_streamk", {"gate": "silu", **_SCALED}),
        ("sm_120", "ring_64x128_w8_fp8_streamk", {"allow_fp8": True}),
    ],
    ids=str,
)
def test_stream_k_scales_the_sums_of_each_main_loop(arch, name, options):
    case, target = dense(21, 56, 1056, **options), ARCHITECTURES[arch]._replace(sms=3)
    launches = kernels_by_name(target)[name].program(case.problem, target).launches
    assert launches[-1].source.entry == "reduce"
    check(arch, name, case)


@pytest.mark.parametrize("tokens", range(1, 81, 13))
def test_each_width_has_a_right_loop(tokens):
    check("sm_89", "ring_80x128_w4", experts(tokens, 8, 160, (tokens,), a_format="bf16"))


@pytest.mark.parametrize(
    ("arch", "a_format"), [("sm_80", "bf16"), ("sm_89", "fp16"), ("sm_120", "fp16")]
)
def test_every_weight_is_exact(arch, a_format):
    target = ARCHITECTURES[arch]

    def multiply(problem, groups):
        run(Device(), kernels_by_name(target)["ring_16x128_w4"], problem, target, groups)

    assert_every_weight_is_exact(multiply, a_format)


@pytest.mark.parametrize(
    "edit",
    [
        drop("cp.async.wait_group"),
        substitute(
            r"cp\.async\.wait_group (\d+)", lambda m: f"cp.async.wait_group {int(m[1]) + 1}"
        ),
        drop("bar.sync"),
    ],
    ids=["no wait", "a wait for too little", "no barrier"],
)
def test_a_missing_hand_over_is_reported(edit):
    check("sm_89", "ring_32x32_w8", _WRAPS)
    with pytest.raises(Fault):
        check("sm_89", "ring_32x32_w8", _WRAPS, edit=edit)


@pytest.mark.parametrize(
    ("arch", "name", "case", "wanted"),
    [
        (*_CASES[2], {"m16n8k16.row.col.f32.f16.f16.f32"}),
        (
            *_CASES[5],
            {"m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3"},
        ),
        (*_CASES[9], {"m16n8k32.row.col.f32.e4m3.e4m3.f32"}),
        (
            *_CASES[10],
            {"m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0"},
        ),
    ],
    ids=["16 bits", "NVFP4", "FP8 on Ada", "FP8 on sm_120"],
)
def test_each_loop_has_its_own_mma(arch, name, case, wanted):
    target = ARCHITECTURES[arch]
    ptx = kernels_by_name(target)[name].build(case.problem, target)[-1].ptx
    assert set(re.findall(r"mma\.sync\.aligned\.(\S+)", ptx)) == wanted


def test_a_stand_in_keeps_to_the_older_instructions():
    def ptx_for(target):
        return kernels_by_name(target)["ring_32x32_w8"].build(_WRAPS.problem, target)[-1].ptx

    hopper = ARCHITECTURES["sm_90"]
    own, standing_in = ptx_for(hopper), ptx_for(ARCHITECTURES["sm_80"]._replace(stand_in=hopper))
    assert ".target sm_90" in standing_in
    for newer in ("griddepcontrol", "mul.rn.bf16x2", "e4m3x2"):
        assert newer in own
        assert newer not in standing_in
