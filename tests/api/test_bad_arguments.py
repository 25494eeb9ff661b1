"""Bad input gets an error that names it, before anything is written."""

import re

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4 import NVFP4Tensor

A = fp4.quantize(torch.randn(4, 32))
B = fp4.quantize(torch.randn(8, 32))
STACK = fp4.quantize(torch.randn(2, 8, 32))
HALF = torch.randn(4, 32).half()
ENDS = torch.tensor([1, 4], dtype=torch.int32)
OUT = torch.zeros(4, 8, dtype=torch.float16)
BYTES = torch.zeros(8, 16, dtype=torch.uint8)

TYPE_ERRORS = {
    "x must be a tensor of": lambda: fp4.quantize(BYTES),
    "global_scale must be a number or a float": lambda: fp4.quantize(HALF, "1"),
    "data must be a tensor of": lambda: NVFP4Tensor.from_rowmajor(HALF, BYTES),
    "scales must be a tensor of": lambda: NVFP4Tensor.from_blocked(BYTES, HALF),
    "use dequantize": lambda: A.to(torch.float16),
    "dtype must be": lambda: A.dequantize(torch.int32),
    "a must be an NVFP4Tensor, or an fp16": lambda: fp4.gemm(HALF.float(), B, out=OUT),
    "b must be an NVFP4Tensor": lambda: fp4.gemm(A, HALF, out=OUT),
    "b2 must be an NVFP4Tensor": lambda: fp4.dual_gemm(A, B, None, out=OUT),
    "bias must be a tensor of": lambda: fp4.gemm(A, B, bias=[0] * 8, out=OUT),
    "out_dtype must be": lambda: fp4.gemm(A, B, out_dtype=torch.int8),
    "out must be a tensor of torch.float32": lambda: fp4.gemm(
        A, B, out=OUT, out_dtype=torch.float32
    ),
    "offsets must be a tensor of torch.int32, got a torch.int64": lambda: fp4.grouped_gemm(
        A, STACK, offsets=ENDS.long(), out=OUT
    ),
    "offsets must be a tensor of torch.int32, got None": lambda: fp4.grouped_dual_gemm(
        A, STACK, STACK, offsets=None
    ),
    "a must be a list when offsets is absent": lambda: fp4.grouped_gemm(A, STACK),
    "a[1] must be fp4, like a[0]": lambda: fp4.grouped_gemm([A, HALF], [B, B]),
    "out[1] must be a tensor of torch.float16": lambda: fp4.grouped_gemm(
        [A, A], [B, B], out=[OUT, OUT.float()]
    ),
    "bias must be a pair (bias1, bias2), got a torch": lambda: fp4.dual_gemm(
        A, B, B, bias=torch.ones(2, 8), out=OUT
    ),
    "bias must be a list when offsets is absent": lambda: fp4.grouped_gemm([A], [B], bias=OUT[0]),
    "allow_fp8 must be True or False, got str": lambda: fp4.gemm(A, B, allow_fp8="no", out=OUT),
    "allow_fp8 must be True or False, got int": lambda: fp4.explain("gemm", 1, 8, 32, allow_fp8=1),
    "limit must be a number": lambda: fp4.ClampedSwiGLU("7"),
    "tensors must be a list": lambda: fp4.concat(A),
    "tensors[1] must be an NVFP4Tensor": lambda: fp4.concat([A, HALF]),
    "m must be an int": lambda: fp4.explain("gemm", 1.5, 8, 32),
}

VALUE_ERRORS = {
    "K a multiple of 16, got a torch.float16 tensor of shape [4, 24]": lambda: fp4.quantize(
        HALF[:, :24]
    ),
    "x must be [rows, K]": lambda: fp4.quantize(HALF[0]),
    "global_scale must not be negative": lambda: fp4.quantize(HALF, -1.0),
    "global_scale must be finite": lambda: fp4.quantize(HALF, float("nan")),
    "global_scale must be one number": lambda: fp4.quantize(HALF, torch.ones(4)),
    "scales must be [8, 2]": lambda: NVFP4Tensor.from_rowmajor(BYTES, BYTES),
    "scales must hold 512 bytes": lambda: NVFP4Tensor.from_blocked(BYTES, BYTES[:, :2]),
    "data must be [rows, K/2]": lambda: NVFP4Tensor.from_blocked(BYTES[:, :4], BYTES),
    "scales must be on cpu": lambda: NVFP4Tensor.from_blocked(B.data, B.scales.to("meta")),
    "blocked must be [..., 512]": lambda: fp4.from_blocked(BYTES, 8, 2),
    "same K, their last dimension, got [4, 16] and [8, 32]": lambda: fp4.gemm(HALF[:, :16], B),
    "a must be on cpu": lambda: fp4.gemm(A.to("meta"), B, out=OUT),
    "a must be [2, M, K]": lambda: fp4.gemm(A, STACK),
    "bias must be [8], got [4]": lambda: fp4.gemm(A, B, bias=torch.ones(4), out=OUT),
    "out must be [4, 8], got [8, 4]": lambda: fp4.gemm(A, B, out=OUT.T),
    "out must be on cpu": lambda: fp4.gemm(A, B, out=OUT.to("meta")),
    "out must not overlap a": lambda: fp4.gemm(HALF, B, out=HALF[:, :8]),
    "out must not overlap b ": lambda: fp4.gemm(A, B, out=B.data.view(torch.half)[:4]),
    "out must not overlap bias": lambda: fp4.gemm(A, B, bias=OUT[3], out=OUT),
    "out must not overlap itself": lambda: fp4.gemm(A, B, out=OUT[:1].expand(4, 8)),
    "out[0] must not overlap out[1]": lambda: fp4.grouped_gemm([A, A], [B, B], out=[OUT, OUT]),
    "out must not require grad": lambda: fp4.gemm(A, B, out=OUT.clone().requires_grad_()),
    "backend must be one of auto, ptx, triton, reference or a kernel's name, got 'cuda'": lambda: (
        fp4.gemm(A, B, backend="cuda")
    ),
    "b2 must be [8, 32], like b1": lambda: fp4.dual_gemm(A, B, A, out=OUT),
    "activation must be one of": lambda: fp4.dual_gemm(A, B, B, activation="swish", out=OUT),
    "or None, got 'SILU'": lambda: fp4.gemm(A, B, activation="SILU", out=OUT),
    "or None, got function": lambda: fp4.grouped_gemm([A], [B], activation=lambda x: x),
    "or a ClampedSwiGLU, got None": lambda: fp4.dual_gemm(A, B, B, activation=None),
    "only where there is a gate": lambda: fp4.gemm(A, B, activation=fp4.ClampedSwiGLU(7), out=OUT),
    "limit must be above zero": lambda: fp4.ClampedSwiGLU(0),
    "got 3 items": lambda: fp4.dual_gemm(A, B, B, bias=[None] * 3, out=OUT),
    "bias[1] must be [8], got [4]": lambda: fp4.dual_gemm(A, B, B, bias=(None, torch.ones(4))),
    "bias[0] must be [8], got [1]": lambda: fp4.grouped_gemm([A], [B], bias=[torch.ones(1)]),
    "bias must hold 1 groups": lambda: fp4.grouped_gemm([A], [B], bias=[]),
    "bias must be [8] or [2, 8], got [8, 2]": lambda: fp4.grouped_gemm(
        A, STACK, offsets=ENDS, bias=torch.ones(8, 2), out=OUT
    ),
    "out must not overlap bias[1]": lambda: fp4.dual_gemm(A, B, B, bias=(None, OUT[0]), out=OUT),
    "out[0] must not overlap bias[0]": lambda: fp4.grouped_gemm([A], [B], bias=[OUT[0]], out=[OUT]),
    "global_scale must be None with per_row": lambda: fp4.quantize(HALF, 1.0, per_row=True),
    "or [4, 1] for one per row": lambda: fp4.quantize(HALF, torch.ones(8, 1)),
    "tensors must not be empty": lambda: fp4.concat([]),
    "only in its rows, got [2, 8, 32] and [4, 32]": lambda: fp4.concat([A, STACK]),
    "tensors[1] must be on cpu": lambda: fp4.concat([A, B.to("meta")]),
    "b must hold 2 groups": lambda: fp4.grouped_gemm([A, A], [B]),
    "b[1] must be [N, K]": lambda: fp4.grouped_gemm([A, A], [B, STACK], out=[OUT, OUT.clone()]),
    "b must be [E, N, K]": lambda: fp4.grouped_gemm(A, B, offsets=ENDS, out=OUT),
    "offsets must be [2], one end per expert": lambda: fp4.grouped_gemm(A, STACK, offsets=ENDS[:1]),
    "at most 4096 groups, got 4097": lambda: fp4.grouped_gemm([A] * 4097, [B] * 4097),
    "at most 1073741824": lambda: fp4.gemm(HALF[:1].expand(2**31, 32), B),
    "op must be one of": lambda: fp4.explain("matmul", 1, 8, 32),
    "arch must be one of": lambda: fp4.explain("gemm", 1, 8, 32, arch="hopper"),
    "k must be a multiple of 16": lambda: fp4.explain("gemm", 1, 8, 24),
    "lists of one length": lambda: fp4.explain("grouped_gemm", [1, 2], [8, 8, 8], 32),
}


@pytest.mark.parametrize("message", [*TYPE_ERRORS, *VALUE_ERRORS])
def test_error(message):
    kind = TypeError if message in TYPE_ERRORS else ValueError
    with pytest.raises(kind, match=re.escape(message)):
        (TYPE_ERRORS | VALUE_ERRORS)[message]()
    assert not OUT.any()


def test_writing_into_out_is_seen_by_autograd():
    out = torch.ones(4, 8)
    loss = (torch.ones(4, 8, requires_grad=True) * out).sum()
    fp4.gemm(A, B, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_known_signature_is_still_checked_for_what_it_leaves_out():
    a, out = HALF.clone(), OUT.clone()
    fp4.gemm(a, B, out=out)
    for message, bad in {
        "overlap a": a.view(-1)[:32].view(4, 8),
        "overlap itself": out[:1].expand(4, 8),
        "require grad": out.clone().requires_grad_(),
    }.items():
        with pytest.raises(ValueError, match=message):
            fp4.gemm(a, B, out=bad)


def test_a_bad_call_is_not_mistaken_for_a_known_one():
    fp4.gemm(A, B)
    fp4.grouped_gemm([HALF] * 3, [B] * 3)
    with pytest.raises(TypeError, match="b2 must be an NVFP4Tensor"):
        fp4.dual_gemm(A, B, None, activation=None)
    with pytest.raises(TypeError, match=r"a must be an NVFP4Tensor"):
        fp4.gemm(A.data, B)
    with pytest.raises(TypeError, match=r"b\[0\] must be an NVFP4Tensor"):
        fp4.grouped_gemm([HALF, HALF], [HALF, B], out=[B, B])
    with pytest.raises(ValueError, match="activation must be one of"):
        fp4.dual_gemm(A, B, B, activation=["silu"])
