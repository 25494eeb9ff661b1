"""The paths of the skinny kernel that its tiles' sizes and the ends of N and K select."""

import pytest

from hybrid_fp4.core.checking.cases import dense, experts, listed
from hybrid_fp4.core.target import ARCHITECTURES, RESERVED_SMEM_BYTES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.skinny import kernel as skinny
from tests.ptxsim import Device
from tests.support.gemm_checks import assert_every_weight_is_exact, assert_right
from tests.support.interpreter import run, with_schedules

HOPPER = ARCHITECTURES["sm_90"]
KERNELS = registry.kernels_by_name(HOPPER)
_PATHS = [
    # Rings that wrap, tiles that span two atoms, and a last tile that reaches past the last atom.
    ("skinny_8x48_w4", dense(3, 250, 1312, a_format="bf16", bias=True, b_row_scales=True)),
    ("skinny_16x112_w4", dense(9, 121, 1056, gate="silu", bias=True, a_row_scales=True)),
    # Two CTAs, of which the second has no K in one case. In the other, tokens need two tiles.
    ("skinny_8x80_w8_k2", dense(2, 8, 160, a_format="fp16", out_format="fp32")),
    ("skinny_24x16_w4_k2", dense(25, 3, 1152, 2, a_row_gap=3, activation="gelu")),
    ("skinny_16x64_w4", experts(22, 24, 128, [0, 17, 17, 20], gate="silu", a_format="bf16")),
    ("skinny_8x96_w4", listed(*[(3, 8, 32)] * 9, a_format="fp16")),
]


@pytest.mark.parametrize(
    ("kernel", "case", "schedule"), with_schedules((KERNELS[name], case) for name, case in _PATHS)
)
def test_every_path(kernel, case, schedule):
    groups = case.operands()
    run(Device(schedule), kernel, case.problem, HOPPER, groups)
    assert_right(case.problem, groups)


def test_every_weight_is_exact():
    def multiply(problem, groups):
        run(Device(), KERNELS["skinny_16x112_w4"], problem, HOPPER, groups)

    assert_every_weight_is_exact(multiply, "bf16")


@pytest.mark.parametrize("n", [4096, 5120, 6144, 7168, 10240, 14336])
def test_the_choice_for_12_tokens_leaves_few_sms_idle(n):
    problem = dense(12, n, 8192, a_format="bf16").problem
    (launch,) = registry.candidates("ptx", problem, HOPPER)[0].program(problem, HOPPER).launches
    assert launch.source.entry == "skinny_gemm"
    assert -launch.blocks % HOPPER.sms <= launch.blocks // 16


@pytest.mark.parametrize("a_format", ["bf16", "fp4"])
@pytest.mark.parametrize("share", [1, 2, 3, 4])
def test_smem_alone_spreads_one_wave_evenly(share, a_format):
    """Registers cannot be relied on for that, since ptxas may use fewer than the limit."""
    room, fitting = HOPPER.smem_bytes + RESERVED_SMEM_BYTES, set()
    for kernel in skinny.KERNELS:
        n = share * 128 * kernel.tile.weight_rows // kernel.split
        problem = dense(8, n, 4096, a_format=a_format).problem
        if kernel.tile.ctas_per_sm(problem, HOPPER, kernel.split) >= share:
            (launch,) = kernel.program(problem, HOPPER).launches
            fitting.add(room // (launch.smem_bytes + RESERVED_SMEM_BYTES))
    assert fitting == {share}
