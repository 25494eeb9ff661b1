"""The `sliced` Triton kernels, as the installed Triton compiles them for each kind of GPU."""

import pytest
import torch

from hybrid_fp4.core.checking.cases import dense, experts
from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.triton_kernels.sliced import kernel as sliced
from tests.support.gemm_checks import assert_right
from tests.support.interpreter import device_for, run

EVERYTHING = {"bias": True, "b_row_scales": True}
CLAMPED = ClampedSwiGLU(1.5, 1.702, 1.0)


def check(kernel, case, target, groups):
    problem = case.problem._replace(allow_fp8=kernel.rounds_to_fp8)
    assert kernel.declines(problem, target) is None
    run(device_for(kernel), kernel, problem, target, groups)
    assert_right(problem, groups, kernel.rounds_to_fp8)
    return kernel.program(problem, target)


@pytest.mark.parametrize(
    ("arch", "name", "case"),
    [
        ("sm_90", "sliced_256x128", dense(260, 136, 144, a_format="bf16", **EVERYTHING)),
        ("sm_90", "sliced_128x128_fp8", dense(5, 66, 560, 2, gate="silu", a_row_gap=3)),
        ("sm_90", "sliced_128x128", experts(135, 136, 80, [0, 131, 2], a_row_scales=True)),
        ("sm_80", "sliced_128x128", experts(20, 66, 80, [3, 20], gate=CLAMPED, **EVERYTHING)),
        ("sm_89", "sliced_128x128_fp8", experts(9, 136, 80, [0, 7], a_format="fp16", bias=True)),
        ("sm_100", "sliced_128x128", dense(130, 136, 272, a_format="fp16", out_format="fp32")),
        ("sm_120", "sliced_128x128", dense(9, 67, 176, gate="gelu", a_format="bf16")),
    ],
    ids=str,
)
def test_products_of_two_slices(arch, name, case, monkeypatch):
    target = ARCHITECTURES[arch]._replace(sms=1)
    kernel, problem = registry.kernels_by_name(target)[name], case.problem
    row_bytes = problem.shapes[0][2] + 4 if kernel.rounds_to_fp8 else 2 * problem.shapes[0][2]
    monkeypatch.setattr(sliced, "MAX_SLICE_BYTES", problem.count * 128 * row_bytes)
    program = check(kernel, case, target, case.operands())
    assert sum(launch.function.__name__ == "sliced_gemm" for launch in program.launches) == 2


def test_fp8_scales_follow_each_row():
    """Tokens and block scales of every size, and tokens that FP8 cannot hold."""
    target = ARCHITECTURES["sm_90"]
    case = dense(12, 24, 4128, a_format="bf16", out_format="fp32")
    (group,) = case.operands()
    group.a[:8] *= torch.exp2(torch.tensor([-100, -30, -9, 0, 7, 20, 60, 90]))[:, None]
    group.a[8], group.a[9, 4100], group.a[10, 3], group.a[11, -1] = 0, torch.inf, torch.nan, 3e4
    scales = group.b.scales.view(torch.uint8).view(-1, 32, 16)
    for row, shift in enumerate((-0x28, -0x20, -9, 0x3F)):
        own = scales[:, row, :4]
        own.copy_(torch.where(own < 0x7F, own.int() + shift, own))
    scales[:, 4, :4], scales[:, 5, :4], scales[-1, 6, 1] = 3, 0, 0x7E
    check(registry.kernels_by_name(target)["sliced_128x128_fp8"], case, target, [group])
    assert group.out.isnan().all(1).nonzero().flatten().tolist() == [9, 10]
