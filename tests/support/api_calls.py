"""One function that makes every kind of public call, for compilers and tracers to work on."""

import torch

import hybrid_fp4 as fp4
from tests.support.helpers import bits


def every_call(device):
    """A function of `x` [M, 64] that makes each kind of call."""
    torch.manual_seed(0)
    w, w2 = (fp4.quantize(torch.randn(48, 64, device=device)) for _ in range(2))
    e, e2 = (fp4.quantize(torch.randn(3, 48, 64, device=device)) for _ in range(2))
    bias, scale = torch.randn(48, device=device), torch.tensor(0.01, device=device)
    ends = torch.tensor([1, 1, 7], dtype=torch.int32, device=device)
    joined, biases = fp4.concat([w, w2]), torch.randn(3, 48, device=device)
    clamped = fp4.ClampedSwiGLU(3.0, 1.702)

    def call(x):
        q, stack = fp4.quantize(x), x.expand(3, -1, -1)
        out = x.new_empty(x.shape[0], 48, dtype=torch.float32)
        return [
            q.data,
            q.scales,
            q.global_scale,
            fp4.gemm(x, w, bias=bias),
            fp4.gemm(fp4.quantize(x, scale), w, out=out),
            fp4.gemm(fp4.quantize(stack, 0.02), e, out_dtype=torch.float16),
            fp4.gemm(fp4.quantize(stack), w),
            fp4.dual_gemm(q, w, w2, activation="gelu"),
            fp4.grouped_gemm(x, e, offsets=ends),
            fp4.grouped_dual_gemm(q, e, e2, offsets=ends),
            *fp4.grouped_gemm([x, x[1:]], [w, w2]),
            *fp4.grouped_gemm([q, q], [w, w2], bias=[None, bias], activation="relu2"),
            fp4.gemm(x, joined, activation="relu2", allow_fp8=True),
            fp4.gemm(fp4.quantize(x, per_row=True), fp4.concat([w, w2])),
            fp4.dual_gemm(x, w, w2, bias=(None, bias), activation=clamped),
            fp4.grouped_gemm(x, e, offsets=ends, bias=biases),
            fp4.grouped_dual_gemm(
                x, e, e2, offsets=ends, bias=(biases, bias), activation=fp4.ClampedSwiGLU(7, beta=1)
            ),
        ]

    return call


def rows(m, device):
    return torch.randn(m, 64, device=device, dtype=torch.bfloat16)


def assert_same(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert torch.equal(bits(result), bits(expected))
