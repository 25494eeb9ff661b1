"""The products.

In all of them, `a` is an `NVFP4Tensor` or an fp16 or bf16 tensor, and weights are `NVFP4Tensor`s
laid out [N, K]. Sums, global scales, bias and the gate are fp32, and the result is rounded once.
`out_dtype` defaults to `out`'s, else to a 16-bit `a`'s, else to bf16. `backend` is "auto", "ptx",
"triton" or "reference"; a forced one that cannot run the problem raises `UnsupportedError`.
"""

import math
from collections.abc import Sequence
from typing import overload

import torch

from hybrid_fp4.api import arguments
from hybrid_fp4.api.arguments import Activations
from hybrid_fp4.api.execution import execute, refuse_backward, row_gap
from hybrid_fp4.api.overlap import check_no_overlap
from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor, matrix_of
from hybrid_fp4.dispatch.plan import resolve_backend


def gemm(
    a: Activations,
    b: NVFP4Tensor,
    *,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`a @ b.T + bias`, for `a` [..., K] and `b` [N, K], or batched with [L, ...] on both."""
    return _product(a, b, None, None, bias, None, out, out_dtype, backend)


def dual_gemm(
    a: Activations,
    b1: NVFP4Tensor,
    b2: NVFP4Tensor,
    *,
    activation: str = "silu",
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """`activation(a @ b1.T) * (a @ b2.T)`, with "silu", "gelu", "gelu_tanh" or "relu"."""
    arguments.check_gate(b1, b2, activation)
    return _product(a, b1, b2, activation, None, None, out, out_dtype, backend)


@overload
def grouped_gemm(
    a: Sequence[Activations],
    b: Sequence[NVFP4Tensor],
    *,
    out: Sequence[torch.Tensor] | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> list[torch.Tensor]: ...


@overload
def grouped_gemm(
    a: Activations,
    b: NVFP4Tensor,
    *,
    offsets: torch.Tensor,
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> torch.Tensor: ...


def grouped_gemm(
    a: Sequence[Activations] | Activations,
    b: Sequence[NVFP4Tensor] | NVFP4Tensor,
    *,
    offsets: torch.Tensor | None = None,
    out: Sequence[torch.Tensor] | torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> list[torch.Tensor] | torch.Tensor:
    """Several products in one launch.

    Given lists, it returns `[a[i] @ b[i].T]`; M, N and K may differ by group. Given `offsets`,
    `a` is [T, K] and `b` is [E, N, K], as in `grouped_dual_gemm`.
    """
    if offsets is None:
        return _listed_products(a, b, out, out_dtype, backend)  # type: ignore[arg-type]
    return _product(a, b, None, None, None, offsets, out, out_dtype, backend)  # type: ignore[arg-type]


def grouped_dual_gemm(
    a: Activations,
    b1: NVFP4Tensor,
    b2: NVFP4Tensor,
    *,
    offsets: torch.Tensor,
    activation: str = "silu",
    out: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """The gate and up half of an MoE layer: `dual_gemm` with each expert's own weights.

    `a` is [T, K], sorted by expert, and the weights are [E, N, K]. `offsets` is an int32 device
    tensor of E cumulative row ends, which the host never reads. Rows past the last come out zero.
    """
    arguments.check_gate(b1, b2, activation)
    if offsets is None:
        raise TypeError("offsets must be a tensor of torch.int32, got None")
    return _product(a, b1, b2, activation, None, offsets, out, out_dtype, backend)


def _product(
    a: Activations,
    b: NVFP4Tensor,
    b2: NVFP4Tensor | None,
    activation: str | None,
    bias: torch.Tensor | None,
    offsets: torch.Tensor | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    backend: str,
) -> torch.Tensor:
    backend = resolve_backend(backend)
    b_name = "b" if b2 is None else "b1"
    a_format = arguments.check_pair(a, b, "a", b_name)
    *leading, k = a.shape
    *stack, n, _ = b.shape
    if offsets is not None:
        arguments.check_rank("a", a, ("T", "K"))
        arguments.check_rank(b_name, b, ("E", "N", "K"))
        arguments.check_offsets(offsets, b)
    elif stack and (len(leading) < 2 or leading[0] != stack[0]):
        raise ValueError(
            f"a must be [{stack[0]}, M, K] for a stack {b_name} of {list(b.shape)}, "
            f"got {list(a.shape)}"
        )
    if bias is not None:
        arguments.check_bias(bias, b)
    arguments.check_sizes(math.prod(leading), n, k)
    dtype = arguments.output_dtype(a, out, out_dtype)
    if out is None:
        result = torch.empty(*leading, n, dtype=dtype, device=b.device)
    else:
        arguments.check_out(out, (*leading, n), b.device)
        check_no_overlap(
            {"out": out}, {"a": a, b_name: b, "b2": b2, "bias": bias, "offsets": offsets}
        )
        result = out

    batch = stack if offsets is None else []
    if isinstance(a, NVFP4Tensor) and len(leading) == 2 and not batch:
        # Each matrix of a stack has padded scales of its own, so its rows cannot be joined.
        for index, part in enumerate(result.detach()):
            _product(matrix_of(a, index), b, b2, activation, bias, None, part, None, backend)
    else:
        m = math.prod(leading[len(batch) :])
        form = "dense" if offsets is None else "experts"
        count = stack[0] if stack else 1
        problem = Problem(
            form, ((m, n, k),), count, activation, a_format, FLOAT_NAMES[dtype], row_gap(a)
        )
        rows, written = a, result
        if isinstance(a, torch.Tensor) and len(leading) != len(batch) + 1:
            rows, written = a.reshape(*batch, m, k), result.reshape(*batch, m, n)
        execute(problem, (Operands(rows, b, written, b2, bias, offsets),), backend)
        if written is not result and written.data_ptr() != result.data_ptr():
            result.copy_(written.view_as(result))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return refuse_backward(result, a, bias)


def _listed_products(
    a: Sequence[Activations],
    b: Sequence[NVFP4Tensor],
    out: Sequence[torch.Tensor] | None,
    out_dtype: torch.dtype | None,
    backend: str,
) -> list[torch.Tensor]:
    backend = resolve_backend(backend)
    for name, value in (("a", a), ("b", b), ("out", a if out is None else out)):
        if not isinstance(value, list | tuple):
            raise TypeError(f"{name} must be a list when offsets is absent, got {describe(value)}")
        if len(value) != len(a):
            raise ValueError(f"{name} must hold {len(a)} groups, like a, got {len(value)}")
    arguments.check_group_count(len(a))
    if not a:
        return []

    a_format = arguments.check_pair(a[0], b[0], "a[0]", "b[0]")
    dtype = arguments.output_dtype(a[0], out[0] if out else None, out_dtype, "out[0]")
    device = b[0].device
    shapes = []
    inputs: dict[str, Activations | None] = {}
    for index, (rows, weights) in enumerate(zip(a, b, strict=True)):
        a_name, b_name = f"a[{index}]", f"b[{index}]"
        own_format = arguments.check_pair(rows, weights, a_name, b_name)
        if own_format != a_format:
            raise TypeError(f"{a_name} must be {a_format}, like a[0], got {own_format}")
        arguments.check_rank(a_name, rows, ("M", "K"))
        arguments.check_rank(b_name, weights, ("N", "K"))
        require_device(b_name, weights.device, "b[0]", device)
        n, k = weights.shape
        shapes.append((rows.shape[0], n, k))
        arguments.check_sizes(*shapes[-1])
        inputs[a_name], inputs[b_name] = rows, weights

    if out is None:
        results = [torch.empty(m, n, dtype=dtype, device=device) for m, n, _ in shapes]
    else:
        outputs = {f"out[{index}]": result for index, result in enumerate(out)}
        for (name, result), shape in zip(outputs.items(), shapes, strict=True):
            require_tensor(name, result, (dtype,))
            arguments.check_out(result, shape[:2], device, name)
        check_no_overlap(outputs, inputs)
        results = list(out)
        torch.autograd.graph.increment_version(results)

    problem = Problem("list", tuple(shapes), 1, None, a_format, FLOAT_NAMES[dtype])
    execute(problem, list(map(Operands, a, b, results)), backend)
    return list(map(refuse_backward, results, a))
