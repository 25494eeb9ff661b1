"""The W4A16 product of a `Linear` whose input needs a gradient, as under an adapter.

The host bounds an eager training step. So the layer's checks and those of `gemm` run only once for
each signature, and later calls go straight to the launch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hybrid_fp4.api import autograd, eager, validate
from hybrid_fp4.api.call import Call, Options
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core import private
from hybrid_fp4.core.memo import Memo
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.nn.inputs import as_autocast_asks, autocast_dtype, check_input, operand


class _Prepared(NamedTuple):
    problem: Problem
    operand_dtype: torch.dtype
    allocate: Callable[[], torch.Tensor]


_prepared: Memo[tuple[Any, ...], _Prepared] = Memo(capacity=4096)


def multiply(
    x: torch.Tensor, weight: NVFP4Tensor, bias: torch.Tensor | None, allow_fp8: bool
) -> torch.Tensor | None:
    """Returns None for a call that must go through `gemm`, such as a traced one."""
    if is_traced(x, weight, bias) or not autograd.tracks_only_a(x, weight, bias):
        return None
    data, dtype, device = weight.data, x.dtype, x.device
    key: tuple[Any, ...] = x.shape, dtype, device, autocast_dtype(x), data.shape, data.device
    key += (allow_fp8,) if bias is None else (allow_fp8, bias.shape, bias.dtype, bias.device)
    problem, operand_dtype, allocate = _prepared.get(key) or _prepared.store(
        key, _prepare(x, weight, bias, allow_fp8), 1
    )
    a, out = x if dtype is operand_dtype else x.to(operand_dtype), allocate()
    eager.launch(problem, (Operands(a, weight, out, None, bias),), device, resolve_backend("auto"))
    return autograd.link_to_a(a, (out, weight, "auto"))


def _prepare(
    x: torch.Tensor, weight: NVFP4Tensor, bias: torch.Tensor | None, allow_fp8: bool
) -> _Prepared:
    check_input("x", x, weight)
    x = as_autocast_asks(x)
    a = operand(x, "16bit")
    call = Call(Options(None, x.dtype, allow_fp8), a, weight, None, bias)
    problem, (shape,), dtype, device = validate.check_call(call)
    assert problem is not None and isinstance(a, torch.Tensor)
    return _Prepared(problem, a.dtype, private.tensor_allocator(shape, dtype, device))
