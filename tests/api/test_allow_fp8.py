"""What `allow_fp8` promises, of its reference and of every family that rounds."""

import math

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core import fp8
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.reference import gemm as reference
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import plan, registry

M, N = 70, 264


@pytest.fixture(
    params=["reference", *(pytest.param(b, marks=pytest.mark.gpu) for b in ("ptx", "triton"))]
)
def in_fp8(request):
    """`a @ b.T` in fp32 on the CPU, by the back end's likeliest kernel that rounds."""

    def multiply(a, b):
        device = "cpu" if request.param == "reference" else default_device()
        group = Operands(a.to(device), b.to(device), torch.full((M, N), math.nan, device=device))
        epilogue = Epilogue(out_format="fp32")
        if request.param == "reference":
            reference.compute(epilogue, [group], in_fp8=True)
            return group.out
        problem = Problem("dense", ((M, N, a.shape[1]),), 1, epilogue, "bf16", allow_fp8=True)
        able = registry.candidates(request.param, problem, target_of(device))
        if not (rounding := [kernel for kernel in able if kernel.rounds_to_fp8]):
            pytest.skip(f"{request.param} has no FP8 kernel for this GPU")
        rounding[0].load(problem, target_of(device), device)([group])
        return group.out.cpu()

    return multiply


def gaussian(k=512):
    torch.manual_seed(0)
    return torch.randn(M, k).bfloat16(), fp4.quantize(torch.randn(N, k))


@pytest.mark.parametrize("k", [512, fp8.MAX_K])
def test_each_row_is_within_5_percent_whatever_its_size(in_fp8, k):
    a, b = gaussian(k)
    a *= 2.0 ** torch.linspace(-60, 60, M).round().unsqueeze(1)
    exact = a.double() @ b.dequantize(torch.float64).T
    errors = (in_fp8(a, b) - exact).norm(dim=1) / exact.norm(dim=1)
    assert 0.02 < errors.min() <= errors.max() < 0.05


@pytest.mark.parametrize("octaves", [5, 10])
def test_a_power_of_two_may_move_from_block_scales_to_the_global_scale(in_fp8, octaves):
    a, b = gaussian()
    rows = fp4.from_blocked(b.scales, N, 512 // 16).float()
    smaller = (rows / 2**octaves).to(torch.float8_e4m3fn)
    assert torch.equal(smaller.float() * 2**octaves, rows)
    moved = fp4.NVFP4Tensor.from_rowmajor(b.data, smaller, b.global_scale * 2**octaves)
    assert torch.equal(in_fp8(a, moved), in_fp8(a, b))


@pytest.mark.parametrize("value", [math.inf, math.nan, 1e30])
def test_an_outlier_reaches_only_its_own_row(in_fp8, value):
    a, b = gaussian()
    a[5] = 0
    wanted = in_fp8(a, b)
    a[3, 100] = value
    result, others = in_fp8(a, b), torch.arange(M) != 3
    assert torch.equal(result[others], wanted[others])
    assert not result[5].any()
    assert result[3].isfinite().tolist() == [math.isfinite(value)] * N


@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_nothing_rounds_without_permission_or_over_too_long_a_k(target):
    for k, allowed in ((4096, False), (fp8.MAX_K + 128, True)):
        problem = Problem("dense", ((4096, 4096, k),), a_format="bf16", allow_fp8=allowed)
        assert not any(
            choice.kernel.rounds_to_fp8 for choice in plan.choices(problem, target, "auto")
        )
