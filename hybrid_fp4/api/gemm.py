"""The four public GEMMs. Each packs its arguments into a record, and runs it eagerly or traced."""

from collections.abc import Sequence
from typing import Any, overload

import torch

from hybrid_fp4.api import autograd, custom_ops, eager, validate
from hybrid_fp4.api.call import Activations, Biases, Call, ListCall, Options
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
    """Compute `activation(a @ b.T + bias)`.

    Sums, global scales, the bias and the activation are fp32, and the result is rounded once.
    In all four GEMMs, `a` and the biases get gradients, and the weights are frozen.

    Args:
        a: The activations [..., K]: an fp16 or bf16 tensor, or an `NVFP4Tensor`.
        b: The weights [N, K]. With a stack [L, N, K], `a` must be [L, M, K].
        bias: [N], or [L, N] for a stack, in fp16, bf16 or fp32.
        activation: None, "silu", "gelu", "gelu_tanh", "relu" or "relu2".
        out: A tensor to write the result into. It must overlap no input.
        out_dtype: fp16, bf16 or fp32. By default that of `out`, else of a 16-bit `a`, else bf16.
        allow_fp8: Permits rounding both operands to e4m3, where that is expected to be faster.
        backend: "auto", "ptx", "triton" or "reference", or the name of one kernel.

    Returns:
        The result [..., N].

    Raises:
        UnsupportedError: A forced back end or kernel cannot run the problem.

    Example:
        >>> w = fp4.quantize(torch.randn(128, 64))
        >>> fp4.gemm(torch.randn(8, 64).bfloat16(), w).shape
        torch.Size([8, 128])
    """
    call = Call(Options(activation, out_dtype, allow_fp8, backend), a, b, out, bias)
    if is_traced(a, b, bias, out):
        return custom_ops.gemm(call)
    if bias is None and not getattr(a, "requires_grad", False):
        return eager.gemm(call)
    return autograd.gemm(call)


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
    """Compute `activation(a @ b1.T + bias[0]) * (a @ b2.T + bias[1])`, as a gated MLP does.

    Args:
        a: The activations, as in `gemm`.
        b1: The gate's weights, [N, K] or [L, N, K].
        b2: The up projection's weights, of the same shape.
        bias: A pair of biases, either of which may be None.
        activation: A name as in `gemm`, or a `ClampedSwiGLU`, which defines the whole gate.
        out, out_dtype, allow_fp8, backend: As in `gemm`.

    Returns:
        The result [..., N].

    Example:
        >>> gate, up = (fp4.quantize(torch.randn(128, 64)) for _ in range(2))
        >>> fp4.dual_gemm(torch.randn(8, 64).bfloat16(), gate, up).shape
        torch.Size([8, 128])
    """
    return _dual(Options(activation, out_dtype, allow_fp8, backend), a, b1, b2, out, bias, None)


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
    """Compute several GEMMs in one launch, given as lists or as the experts of an MoE layer.

    Args:
        a: A list of activations [M, K]. With `offsets`, one matrix [T, K], sorted by expert.
        b: A list of weights [N, K], where M, N and K may differ by group. With `offsets`, one
            stack [E, N, K].
        offsets: An int32 tensor of E cumulative row ends, on the device. The host never reads it.
            Rows past the last end come out zero.
        bias: A list with an [N] or None for each group. With `offsets`, [E, N] or [N].
        out: A list of tensors, or with `offsets` one tensor.
        activation, out_dtype, allow_fp8, backend: As in `gemm`.

    Returns:
        A list of results [M, N], or with `offsets` one result [T, N].

    Example:
        >>> x, w = torch.randn(8, 64).bfloat16(), fp4.quantize(torch.randn(128, 64))
        >>> [len(y) for y in fp4.grouped_gemm([x[:3], x[3:]], [w, w])]
        [3, 5]
        >>> experts = fp4.quantize(torch.randn(2, 128, 64))
        >>> fp4.grouped_gemm(x, experts, offsets=torch.tensor([3, 8]).int()).shape
        torch.Size([8, 128])
    """
    options = Options(activation, out_dtype, allow_fp8, backend)
    is_eager = not is_traced(a, b, bias, offsets, out)
    if offsets is None:
        lists = ListCall(options, a, b, out, bias)
        if is_eager:
            return autograd.track_list(eager.gemm_list(lists), lists)
        return custom_ops.gemm_list(lists)
    call = Call(options, a, b, out, bias, offsets)
    if not is_eager:
        return custom_ops.gemm(call)
    if bias is None and not getattr(a, "requires_grad", False):
        return eager.gemm(call)
    return autograd.track_gemm(eager.gemm(call), call)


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
    """Compute `dual_gemm` with each expert's own weights: the gate and up half of an MoE layer.

    Args:
        a: The activations [T, K], sorted by expert.
        b1: The gates' weights [E, N, K].
        b2: The up projections' weights [E, N, K].
        offsets: E cumulative row ends, as in `grouped_gemm`.
        bias: A pair of biases, each [E, N], [N] or None.
        activation, out, out_dtype, allow_fp8, backend: As in `dual_gemm`.

    Returns:
        The result [T, N].

    Example:
        >>> gate, up = (fp4.quantize(torch.randn(2, 128, 64)) for _ in range(2))
        >>> x, ends = torch.randn(8, 64).bfloat16(), torch.tensor([3, 8]).int()
        >>> fp4.grouped_dual_gemm(x, gate, up, offsets=ends).shape
        torch.Size([8, 128])
    """
    if offsets is None:  # In a `Call`, that would ask for a GEMM without groups.
        validate.require_offsets(offsets)
    return _dual(Options(activation, out_dtype, allow_fp8, backend), a, b1, b2, out, bias, offsets)


def _dual(
    options: Options,
    a: Activations,
    b1: NVFP4Tensor,
    b2: NVFP4Tensor,
    out: torch.Tensor | None,
    bias: Biases | None,
    offsets: torch.Tensor | None,
) -> torch.Tensor:
    if b2 is None:  # In a `Call`, that would ask for a plain GEMM.
        validate.require_nvfp4("b2", b2)
    bias1, bias2 = (None, None) if bias is None else validate.bias_pair(bias)
    call = Call(options, a, b1, out, bias1, offsets, b2, bias2)
    if is_traced(*call[1:]):
        return custom_ops.gemm(call)
    if bias1 is None and bias2 is None and not getattr(a, "requires_grad", False):
        return eager.gemm(call)
    return autograd.track_gemm(eager.gemm(call), call)
