"""The products.

In all of them, `a` is an `NVFP4Tensor` or an fp16 or bf16 tensor, and weights are `NVFP4Tensor`s
laid out [N, K]. Sums, global scales, bias and the gate are fp32, and the result is rounded once.
`out_dtype` defaults to `out`'s, else to a 16-bit `a`'s, else to bf16. `backend` is "auto", "ptx",
"triton" or "reference"; a forced one that cannot run the problem raises `UnsupportedError`.
`allow_fp8` permits rounding both operands to e4m3, where FP8 tensor cores are faster.
`activation` is "silu", "gelu", "gelu_tanh", "relu" or "relu2".
"""

from collections.abc import Sequence
from typing import Any, overload

import torch

from hybrid_fp4.api import eager, traced
from hybrid_fp4.api.arguments import Activations, Biases, bias_pair
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.tensor import NVFP4Tensor


def gemm(
    a: Activations,
    b: NVFP4Tensor,
    *,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> torch.Tensor:
    """`activation(a @ b.T + bias)`, for `a` [..., K] and `b` [N, K], or with [L, ...] on both."""
    steps = traced if is_traced(a, b, bias, out) else eager
    return steps.product(
        "gemm", a, b, None, activation, bias, None, None, out, out_dtype, allow_fp8, backend
    )


def dual_gemm(
    a: Activations,
    b1: NVFP4Tensor,
    b2: NVFP4Tensor,
    *,
    bias: Biases | None = None,
    activation: Activation = "silu",
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> torch.Tensor:
    """`activation(a @ b1.T + bias[0]) * (a @ b2.T + bias[1])`. Either bias may be None.

    `activation` may also be a `ClampedSwiGLU`, which defines the whole gate.
    """
    bias1, bias2 = (None, None) if bias is None else bias_pair(bias)
    steps = traced if is_traced(a, b1, b2, bias1, bias2, out) else eager
    return steps.product(
        "dual_gemm", a, b1, b2, activation, bias1, bias2, None, out, out_dtype, allow_fp8, backend
    )


@overload
def grouped_gemm(
    a: Sequence[Activations],
    b: Sequence[NVFP4Tensor],
    *,
    bias: Biases | None = None,
    activation: str | None = None,
    out: Sequence[torch.Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> list[torch.Tensor]: ...


@overload
def grouped_gemm(
    a: Activations,
    b: NVFP4Tensor,
    *,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> torch.Tensor: ...


def grouped_gemm(
    a: Any,
    b: Any,
    *,
    offsets: torch.Tensor | None = None,
    bias: Any = None,
    activation: str | None = None,
    out: Any = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> list[torch.Tensor] | torch.Tensor:
    """Several products in one launch.

    Given lists, it returns `[activation(a[i] @ b[i].T + bias[i])]`. M, N and K may differ by group,
    and any bias may be None. Given `offsets`, `a` is [T, K], `b` is [E, N, K] and `bias` is
    [E, N] or [N], as in `grouped_dual_gemm`.
    """
    steps = traced if is_traced(a, b, bias, offsets, out) else eager
    if offsets is None:
        return steps.listed_products(a, b, activation, bias, out, out_dtype, allow_fp8, backend)
    return steps.product(
        "grouped_gemm",
        a,
        b,
        None,
        activation,
        bias,
        None,
        offsets,
        out,
        out_dtype,
        allow_fp8,
        backend,
    )


def grouped_dual_gemm(
    a: Activations,
    b1: NVFP4Tensor,
    b2: NVFP4Tensor,
    *,
    offsets: torch.Tensor,
    bias: Biases | None = None,
    activation: Activation = "silu",
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    allow_fp8: bool = False,
    backend: str = "auto",
) -> torch.Tensor:
    """The gate and up half of an MoE layer: `dual_gemm` with each expert's own weights.

    `a` is [T, K], sorted by expert, and the weights are [E, N, K]. `offsets` is an int32 device
    tensor of E cumulative row ends, which the host never reads. Rows past the last come out zero.
    """
    bias1, bias2 = (None, None) if bias is None else bias_pair(bias)
    steps = traced if is_traced(a, b1, b2, bias1, bias2, offsets, out) else eager
    return steps.product(
        "grouped_dual_gemm",
        a,
        b1,
        b2,
        activation,
        bias1,
        bias2,
        offsets,
        out,
        out_dtype,
        allow_fp8,
        backend,
    )
