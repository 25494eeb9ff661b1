"""Checks of the GEMMs' arguments. Each error names the argument, the rule and the value given."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.api.call import Activations, Biases, Call, ListCall
from hybrid_fp4.core.epilogue import ACTIVATIONS, ClampedSwiGLU, Epilogue
from hybrid_fp4.core.errors import describe, require_bool, require_device, require_tensor
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.problem import (
    MAX_BATCH,
    MAX_GROUPS,
    MAX_K,
    MAX_ROWS,
    MAX_VALUES,
    Problem,
)
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales

_FLOATS = tuple(FLOAT_NAMES)
_HALVES = (torch.float16, torch.bfloat16)


class Checked(NamedTuple):
    """What a well-formed call asks for."""

    problem: Problem | None
    """None where a stack of NVFP4 activations meets one weight, which no kernel takes whole."""
    out_shapes: tuple[tuple[int, ...], ...]
    out_dtype: torch.dtype
    device: torch.device


def check_call(call: Call) -> Checked:
    (activation, out_dtype, allow_fp8, _), a, b, out, bias, offsets, b2, bias2 = call
    dual, grouped = b2 is not None, offsets is not None
    b_name = "b1" if dual else "b"
    a_format, a_shape, b_shape = _check_pair(a, b, "a", b_name)
    if dual:
        _check_up(b, b2)
    check_activation(activation, dual)
    require_bool("allow_fp8", allow_fp8)
    *leading, k = a_shape
    *stack, n, _ = b_shape
    if grouped:
        check_rank("a", a, ("T", "K"))
        check_rank(b_name, b, ("E", "N", "K"))
        _check_offsets(offsets, b)
    elif stack and (len(leading) < 2 or leading[0] != stack[0]):
        raise ValueError(
            f"a must be [{stack[0]}, M, K] for a stack {b_name} of {list(b.shape)}, "
            f"got {list(a.shape)}"
        )
    if bias is not None:
        check_bias(bias, b, "bias[0]" if dual else "bias")
    if bias2 is not None:
        check_bias(bias2, b, "bias[1]")
    check_sizes(math.prod(leading), n, k, math.prod(stack))
    if a_format == "fp4":
        check_operand("a", a.shape)
    dtype = _output_dtype(a, out, out_dtype)
    if out is not None:
        _check_out(out, (*leading, n), b.device)

    problem = None
    if stack or a_format != "fp4" or len(leading) == 1:
        m = math.prod(leading[1:] if stack and not grouped else leading)
        form, count = "experts" if grouped else "dense", stack[0] if stack else 1
        epilogue = Epilogue.of(dual, activation, FLOAT_NAMES[dtype])
        row_scales = _has_row_scales(a)
        problem = Problem(form, ((m, n, k),), count, epilogue, a_format, 0, row_scales, allow_fp8)
    return Checked(problem, ((*leading, n),), dtype, b.device)


def bias_pair(bias: object) -> Biases:
    """The `bias` of a dual GEMM."""
    if not isinstance(bias, (list, tuple)):
        raise TypeError(f"bias must be a pair (bias1, bias2), got {describe(bias)}")
    if len(bias) != 2:
        raise ValueError(f"bias must be a pair (bias1, bias2), got {len(bias)} items")
    return bias


def check_lists(call: ListCall) -> None:
    """Checks that the lists are equally long. `check_list_call` looks at their items."""
    for name, value in (("a", call.a), ("b", call.b), ("bias", call.bias), ("out", call.out)):
        if value is None and name in ("bias", "out"):
            continue
        if not isinstance(value, (list, tuple)):
            raise TypeError(f"{name} must be a list when offsets is absent, got {describe(value)}")
        if name == "a":
            count = len(value)
        elif len(value) != count:
            raise ValueError(f"{name} must hold {count} groups, like a, got {len(value)}")
    check_group_count(count)


def check_list_call(call: ListCall) -> Checked:
    (activation, out_dtype, allow_fp8, _), a, b, out, biases = call
    check_activation(activation, gated=False)
    require_bool("allow_fp8", allow_fp8)
    a_format, _, _ = _check_pair(a[0], b[0], "a[0]", "b[0]")
    dtype = _output_dtype(a[0], out[0] if out else None, out_dtype, "out[0]")
    device = b[0].device
    shapes = []
    for index, (rows, weights) in enumerate(zip(a, b, strict=True)):
        a_name, b_name = f"a[{index}]", f"b[{index}]"
        own_format, a_shape, b_shape = _check_pair(rows, weights, a_name, b_name)
        if own_format != a_format:
            raise TypeError(f"{a_name} must be {a_format}, like a[0], got {own_format}")
        if len(a_shape) != 2 or len(b_shape) != 2:
            check_rank(a_name, rows, ("M", "K"))
            check_rank(b_name, weights, ("N", "K"))
        require_device(b_name, weights.device, "b[0]", device)
        m, n, k = a_shape[0], b_shape[0], b_shape[1]
        check_sizes(m, n, k)
        shapes.append((m, n, k))
        if biases and (bias := biases[index]) is not None:
            check_bias(bias, weights, f"bias[{index}]")
        if out:
            require_tensor(f"out[{index}]", out[index], (dtype,))
            _check_out(out[index], (m, n), device, f"out[{index}]")
    epilogue = Epilogue.of(False, activation, FLOAT_NAMES[dtype])
    row_scales = a_format == "fp4" and any(map(_has_row_scales, a))
    problem = Problem("list", tuple(shapes), 1, epilogue, a_format, 0, row_scales, allow_fp8)
    return Checked(problem, tuple((m, n) for m, n, _ in shapes), dtype, device)


def check_untracked(name: str, out: torch.Tensor) -> None:
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} must not require grad: leave out `out`, and use the result")


def check_group_count(count: int) -> None:
    if count > MAX_GROUPS:
        raise ValueError(f"a grouped GEMM takes at most {MAX_GROUPS} groups, got {count}")


def check_sizes(rows: int, n: int, k: int, matrices: int = 1) -> None:
    """`rows` counts all of `a`, and `matrices` is the length of the stack of weights."""
    if k > MAX_K:
        raise _too_large("K", k, MAX_K)
    if matrices > MAX_BATCH:
        raise _too_large("the length of a stack", matrices, MAX_BATCH)
    if matrices * n > MAX_ROWS:
        raise _too_large("N, over the whole stack,", matrices * n, MAX_ROWS)
    if matrices * n * k > MAX_VALUES:
        raise _too_large("the values of the weights", matrices * n * k, MAX_VALUES)
    check_rows(rows, n, k)


def check_rows(rows: int, n: int, k: int) -> None:
    """The limits that depend on `a`. Layers ask on every call, before they cast or copy it."""
    if rows > MAX_ROWS:
        raise _too_large("the rows of a", rows, MAX_ROWS)
    if rows * k > MAX_VALUES:
        raise _too_large("the values of a", rows * k, MAX_VALUES)
    if rows * n > MAX_VALUES:
        raise _too_large("the values of the output", rows * n, MAX_VALUES)


def check_operand(name: str, shape: Sequence[int]) -> None:
    """The limits of a [rows, K] or [L, rows, K] on either side of a GEMM."""
    matrices, k = shape[0] if len(shape) == 3 else 1, shape[-1]
    rows = matrices * shape[-2]
    if matrices > MAX_BATCH or rows > MAX_ROWS or k > MAX_K or rows * k > MAX_VALUES:
        raise ValueError(
            f"{name} must have at most {MAX_BATCH} matrices, a K of {MAX_K}, and in all "
            f"{MAX_ROWS} rows and {MAX_VALUES} values, got {list(shape)}"
        )


def _too_large(what: str, size: int, limit: int) -> ValueError:
    return ValueError(f"{what} must be at most {limit}, got {size}")


def _check_pair(
    a: Activations, b: NVFP4Tensor, a_name: str, b_name: str
) -> tuple[str, torch.Size, torch.Size]:
    """Returns the format of `a`, and both shapes, which an `NVFP4Tensor` is slow to work out."""
    require_nvfp4(b_name, b)
    if isinstance(a, NVFP4Tensor):
        a_format = "fp4"
    elif isinstance(a, torch.Tensor) and a.dtype in _HALVES and a.ndim:
        a_format = FLOAT_NAMES[a.dtype]
    else:
        raise TypeError(
            f"{a_name} must be an NVFP4Tensor, or an fp16 or bf16 tensor [..., K], "
            f"got {describe(a)}"
        )
    a_shape, b_shape = a.shape, b.shape
    if a_shape[-1] != b_shape[-1]:
        raise ValueError(
            f"{a_name} and {b_name} must have the same K, their last dimension, "
            f"got {list(a_shape)} and {list(b_shape)}"
        )
    require_device(a_name, a.device, b_name, b.device)
    return a_format, a_shape, b_shape


def _has_row_scales(a: Activations) -> bool:
    return isinstance(a, NVFP4Tensor) and has_row_scales(a)


def _check_up(b1: NVFP4Tensor, b2: Any) -> None:
    require_nvfp4("b2", b2)
    if b2.shape != b1.shape:
        raise ValueError(f"b2 must be {list(b1.shape)}, like b1, got {list(b2.shape)}")
    require_device("b2", b2.device, "b1", b1.device)


def check_activation(activation: object, gated: bool) -> None:
    """A gated GEMM needs an activation, and a plain one may have none."""
    if isinstance(activation, ClampedSwiGLU):
        if not gated:
            raise ValueError("activation may be a ClampedSwiGLU only where there is a gate")
    elif isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise _unknown_activation(repr(activation), gated)
    elif activation is not None or gated:
        raise _unknown_activation("None" if activation is None else describe(activation), gated)


def _unknown_activation(given: str, gated: bool) -> ValueError:
    other = "a ClampedSwiGLU" if gated else "None"
    return ValueError(f"activation must be one of {', '.join(ACTIVATIONS)} or {other}, got {given}")


def check_rank(name: str, value: Activations, layout: tuple[str, ...]) -> None:
    if len(value.shape) != len(layout):
        raise ValueError(f"{name} must be [{', '.join(layout)}], got {list(value.shape)}")


def check_bias(bias: torch.Tensor, b: NVFP4Tensor, name: str = "bias") -> None:
    require_tensor(name, bias, _FLOATS)
    if bias.shape != b.shape[-2:-1] and bias.shape != b.shape[:-1]:
        per_matrix = f" or {list(b.shape[:-1])}" if len(b.shape) == 3 else ""
        raise ValueError(f"{name} must be [{b.shape[-2]}]{per_matrix}, got {list(bias.shape)}")
    require_device(name, bias.device, "the weights", b.device)


def require_offsets(offsets: object) -> None:
    require_tensor("offsets", offsets, (torch.int32,))


def _check_offsets(offsets: Any, b: NVFP4Tensor) -> None:
    require_offsets(offsets)
    if offsets.shape != b.shape[:1]:
        raise ValueError(
            f"offsets must be [{b.shape[0]}], one end per expert, got {list(offsets.shape)}"
        )
    require_device("offsets", offsets.device, "b", b.device)
    check_group_count(b.shape[0])


def _output_dtype(
    a: Activations, out: torch.Tensor | None, out_dtype: torch.dtype | None, name: str = "out"
) -> torch.dtype:
    if out_dtype is not None and out_dtype not in _FLOATS:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, _FLOATS))}, got {out_dtype!r}")
    if out is not None:
        require_tensor(name, out, (out_dtype,) if out_dtype else _FLOATS)
        return out.dtype
    return out_dtype or (torch.bfloat16 if isinstance(a, NVFP4Tensor) else a.dtype)


def _check_out(
    out: torch.Tensor, shape: tuple[int, ...], device: torch.device, name: str = "out"
) -> None:
    if out.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, got {list(out.shape)}")
    require_device(name, out.device, "b", device)


def require_nvfp4(name: str, value: object) -> None:
    if not isinstance(value, NVFP4Tensor):
        raise TypeError(f"{name} must be an NVFP4Tensor (see quantize), got {describe(value)}")
