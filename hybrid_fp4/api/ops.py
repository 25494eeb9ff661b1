"""The custom ops that stand for our calls in a traced graph. Eager calls skip them.

An operand is a list of tensors: one for 16-bit values, three for NVFP4. Scales travel as bytes,
since much of torch has no arithmetic for e4m3. Ops take no tensor that requires grad.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hybrid_fp4.api import batching, eager, routed
from hybrid_fp4.api.arguments import Activations
from hybrid_fp4.api.autograd import NO_BACKWARD
from hybrid_fp4.core import routing
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.tensor import NVFP4Tensor, uninitialized
from hybrid_fp4.core.wrappers import gathered
from hybrid_fp4.dispatch import passes

Parts = Sequence[torch.Tensor]

# `torch.library.custom_op` would cost each call several times as much host time.
_LIBRARY = torch.library.Library("hybrid_fp4", "DEF")


def argument(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A tensor as an op takes it."""
    return None if tensor is None else gathered(tensor.detach())


def parts_of(value: Activations | None) -> list[torch.Tensor]:
    if isinstance(value, NVFP4Tensor):
        return [value.data, value.scales.view(torch.uint8), value.global_scale.detach()]
    return [] if value is None else [gathered(value.detach())]


def from_parts(parts: Parts) -> Any:
    if len(parts) == 3:
        return NVFP4Tensor(parts[0], parts[1].view(torch.float8_e4m3fn), parts[2])
    return parts[0] if parts else None


def _define(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hybrid_fp4::{name}", allocate, lib=_LIBRARY)
    op = getattr(torch.ops.hybrid_fp4, name).default
    torch.library.register_vmap(op, functools.partial(batching.in_turn, op), lib=_LIBRARY)
    return op


def _product(
    op: str,
    a: Parts,
    b: Parts,
    b2: Parts,
    activation: str | None,
    bias: torch.Tensor | None,
    offsets: torch.Tensor | None,
    dtype: torch.dtype,
    backend: str,
    bias2: torch.Tensor | None = None,
    parameters: Sequence[float] = (),
    allow_fp8: bool = False,
) -> torch.Tensor:
    operands = from_parts(a), from_parts(b), from_parts(b2)
    argument = activation and Epilogue(bool(b2), activation, tuple(parameters)).argument
    return eager.product(
        op, *operands, argument, bias, bias2, offsets, None, dtype, allow_fp8, backend
    )


def _empty_product(op: str, a: Parts, b: Parts, *others: Any) -> torch.Tensor:
    _b2, _activation, _bias, _offsets, dtype, *_ = others
    return a[0].new_empty((*a[0].shape[:-1], b[0].shape[-2]), dtype=dtype)


product = _define(
    "product(str op, Tensor[] a, Tensor[] b, Tensor[] b2, str? activation, Tensor? bias, "
    "Tensor? offsets, ScalarType dtype, str backend, Tensor? bias2=None, float[] parameters=[], "
    "bool allow_fp8=False) -> Tensor",
    _product,
    _empty_product,
)


def _groups(a: Parts, b: Parts) -> tuple[list[Any], list[Any]]:
    step = len(a) * 3 // len(b)
    return (
        [from_parts(a[first : first + step]) for first in range(0, len(a), step)],
        [from_parts(b[first : first + 3]) for first in range(0, len(b), 3)],
    )


def _listed_products(
    a: Parts,
    b: Parts,
    dtype: torch.dtype,
    backend: str,
    activation: str | None,
    biases: Parts,
    biased_groups: Sequence[int],
    allow_fp8: bool,
) -> Parts:
    all_a, all_b = _groups(a, b)
    by_group = dict(zip(biased_groups, biases, strict=True))
    bias = list(map(by_group.get, range(len(all_a)))) if biases else None
    return eager.listed_products(all_a, all_b, activation, bias, None, dtype, allow_fp8, backend)


def _empty_products(a: Parts, b: Parts, dtype: torch.dtype, *others: Any) -> Parts:
    return [
        b[0].new_empty((rows.shape[0], weights.shape[0]), dtype=dtype)
        for rows, weights in zip(*_groups(a, b), strict=True)
    ]


# torch does not look inside a `Tensor[]?`, so a wrapper in one would reach the kernels.
listed_products = _define(
    "listed_products(Tensor[] a, Tensor[] b, ScalarType dtype, str backend, "
    "str? activation, Tensor[] biases, int[] biased_groups, bool allow_fp8) -> Tensor[]",
    _listed_products,
    _empty_products,
)


def _new_parts(make: Callable[..., NVFP4Tensor]) -> Callable[..., Parts]:
    """An op may not return its input, so a given global scale is left out."""

    def run(x: torch.Tensor, scale: torch.Tensor | None, per_row: bool = False) -> Parts:
        parts = parts_of(make(x, scale, per_row))
        return parts if scale is None else parts[:2]

    return run


def _spread_product(
    x: torch.Tensor,
    index: torch.Tensor,
    b: Parts,
    b2: Parts,
    activation: str,
    parameters: Sequence[float],
    bias: torch.Tensor | None,
    bias2: torch.Tensor | None,
    *options: Any,
) -> routing.Spread:
    argument = Epilogue(bool(b2), activation, tuple(parameters)).argument
    return routed.product(x, index, from_parts(b), from_parts(b2), argument, bias, bias2, *options)


def _empty_spread_product(
    x: torch.Tensor, index: torch.Tensor, b: Parts, *others: Any
) -> routing.Spread:
    experts, n, _ = b[0].shape
    return routing.empty_spread(x.new_empty(0, n), index, experts)


def _refuse_gradient(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> NoReturn:
    raise RuntimeError(NO_BACKWARD)


quantize = _define(
    "quantize(Tensor x, Tensor? global_scale, bool per_row=False) -> Tensor[]",
    _new_parts(passes.quantize),
    _new_parts(uninitialized),
)
# Only programs that release cdb8361 exported call this one.
spread = _define(
    "spread(Tensor x, Tensor index, int experts) -> (Tensor, Tensor, Tensor)",
    passes.spread,
    routing.empty_spread,
)
spread_product = _define(
    "spread_product(Tensor x, Tensor index, Tensor[] b, Tensor[] b2, str activation, "
    "float[] parameters, Tensor? bias, Tensor? bias2, bool allow_fp8, bool quantizes=False, "
    "Tensor? input_scale=None) -> (Tensor, Tensor, Tensor)",
    _spread_product,
    _empty_spread_product,
)
combine = _define(
    "combine(Tensor rows, Tensor places, Tensor weights) -> Tensor",
    passes.combine,
    routing.empty_combination,
)
refuse_gradient = _define(
    "refuse_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
