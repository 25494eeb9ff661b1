"""The direct kernels as they are compiled for other GPUs than Hopper."""

import pytest

from hybrid_fp4.core.checking.cases import dense, experts, listed
from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.ptx_kernels.direct.kernel import DirectKernel
from hybrid_fp4.ptx_kernels.direct.tile import TileConfig
from tests.ptxsim import Device
from tests.support.gemm_checks import assert_every_weight_is_exact, assert_right
from tests.support.interpreter import run

EVERY_INPUT = {"bias": True, "a_row_scales": True, "b_row_scales": True}
_CASES = {
    "packed": (
        DirectKernel(TileConfig(8, 32, 2)),
        dense(9, 40, 288, 2, activation="relu2", **EVERY_INPUT),
    ),
    "experts": (
        DirectKernel(TileConfig(8, 64, 2)),
        experts(12, 24, 160, [0, 9, 9, 11], gate=ClampedSwiGLU(0.7), a_format="bf16", bias=True),
    ),
    "long list": (DirectKernel(TileConfig(16, 32, 4)), listed(*[(3, 8, 32)] * 9, a_format="fp16")),
}


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        *(("sm_80", name) for name in _CASES),
        ("sm_89", "packed"),
        ("sm_89", "experts"),
        ("sm_100", "experts"),
        ("sm_120", "packed"),
    ],
)
def test_products_are_right(arch, name):
    kernel, case = _CASES[name]
    groups = case.operands()
    run(Device(), kernel, case.problem, ARCHITECTURES[arch], groups)
    assert_right(case.problem, groups)


@pytest.mark.parametrize(
    ("arch", "a_format"), [("sm_80", "fp16"), ("sm_80", "bf16"), ("sm_89", "bf16")]
)
def test_every_weight_is_exact(arch, a_format):
    def multiply(problem, groups):
        run(Device(), DirectKernel(TileConfig(16, 32, 4)), problem, ARCHITECTURES[arch], groups)

    assert_every_weight_is_exact(multiply, a_format)
