"""The custom ops that stand for our calls in a traced graph. Eager calls skip them.

Each public function here packs a call into an op's arguments. The op unpacks them again, and makes
the eager call. An operand travels as a list of tensors: one for 16-bit values, and three for NVFP4.
Scales travel as bytes, since much of torch has no arithmetic for e4m3.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from hybrid_fp4.api import eager, moe, validate, vmap
from hybrid_fp4.api.autograd import NO_BACKWARD, refuse_backward
from hybrid_fp4.api.call import Activations, Call, ListCall, MoeCall, Options
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.tensor import NVFP4Tensor, uninitialized
from hybrid_fp4.core.wrappers import copy_into, gathered
from hybrid_fp4.dispatch import helper_kernels

Parts = Sequence[torch.Tensor]

# `torch.library.custom_op` would cost each call several times as much host time.
_LIBRARY = torch.library.Library("hybrid_fp4", "DEF")
_OPTIONS = "ScalarType dtype, str activation, float[] parameters, bool allow_fp8, str backend"


def _define(schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"hybrid_fp4::{name}", allocate, lib=_LIBRARY)
    op = getattr(torch.ops.hybrid_fp4, name).default
    torch.library.register_vmap(op, functools.partial(vmap.in_turn, op), lib=_LIBRARY)
    return op


def _pack_options(options: Options, dtype: torch.dtype | None) -> tuple[Any, ...]:
    _, activation, parameters, _ = Epilogue.of(False, options.activation)
    return dtype, activation, list(parameters), options.allow_fp8, options.backend


def _unpack_options(
    dtype: torch.dtype, activation: str, parameters: Sequence[float], allow_fp8: bool, backend: str
) -> Options:
    return Options(
        Epilogue(False, activation, tuple(parameters)).argument, dtype, allow_fp8, backend
    )


def _pack(value: Activations | None) -> list[torch.Tensor]:
    """An op takes no tensor that requires grad, and no `DTensor`."""
    if isinstance(value, NVFP4Tensor):
        return [value.data, value.scales.view(torch.uint8), value.global_scale.detach()]
    return [] if value is None else [gathered(value.detach())]


def _unpack(parts: Parts) -> Any:
    if len(parts) == 3:
        return NVFP4Tensor(parts[0], parts[1].view(torch.float8_e4m3fn), parts[2])
    return parts[0] if parts else None


def _deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None else copy_into(out, result)


def gemm(call: Call) -> torch.Tensor:
    options, a, b, out, bias, offsets, b2, bias2 = call
    dtype = validate.check_call(call).out_dtype
    if out is not None:
        validate.check_untracked("out", out)
    result = _gemm(*map(_pack, (a, b, bias, offsets, b2, bias2)), *_pack_options(options, dtype))
    return _deliver(refuse_backward(result, a, bias, bias2), out)


def _run_gemm(*arguments: Any) -> torch.Tensor:
    a, b, *others = map(_unpack, arguments[:6])
    return eager.gemm(Call(_unpack_options(*arguments[6:]), a, b, None, *others))


_gemm = _define(
    "gemm(Tensor[] a, Tensor[] b, Tensor[] bias, Tensor[] offsets, Tensor[] b2, Tensor[] bias2, "
    f"{_OPTIONS}) -> Tensor",
    _run_gemm,
    lambda a, b, *others: a[0].new_empty((*a[0].shape[:-1], b[0].shape[-2]), dtype=others[4]),
)


def gemm_list(call: ListCall) -> list[torch.Tensor]:
    options, a, b, out, bias = call
    validate.check_lists(call)
    if not a:
        return []
    dtype = validate.check_list_call(call).out_dtype
    for index, given in enumerate(out or ()):
        validate.check_untracked(f"out[{index}]", given)
    biases = bias or (None,) * len(a)
    parts = [[part for value in values for part in _pack(value)] for values in (a, b, biases)]
    biased = [index for index, own in enumerate(biases) if own is not None]
    results = _gemm_list(*parts, biased, *_pack_options(options, dtype))
    return [
        _deliver(refuse_backward(result, a[index], biases[index]), out[index] if out else None)
        for index, result in enumerate(results)
    ]


def _unpack_groups(a: Parts, b: Parts) -> tuple[list[Any], list[Any]]:
    step = len(a) * 3 // len(b)
    return (
        [_unpack(a[first : first + step]) for first in range(0, len(a), step)],
        [_unpack(b[first : first + 3]) for first in range(0, len(b), 3)],
    )


def _run_gemm_list(
    a: Parts, b: Parts, biases: Parts, biased: Sequence[int], *options: Any
) -> Parts:
    all_a, all_b = _unpack_groups(a, b)
    by_group = dict(zip(biased, biases, strict=True))
    bias = list(map(by_group.get, range(len(all_a)))) if biases else None
    return eager.gemm_list(ListCall(_unpack_options(*options), all_a, all_b, None, bias))


def _allocate_list(a: Parts, b: Parts, *others: Any) -> Parts:
    return [
        b[0].new_empty((rows.shape[0], weights.shape[0]), dtype=others[2])
        for rows, weights in zip(*_unpack_groups(a, b), strict=True)
    ]


# torch does not look inside a `Tensor[]?`, so a wrapper in one would reach the kernels.
_gemm_list = _define(
    f"gemm_list(Tensor[] a, Tensor[] b, Tensor[] biases, int[] biased, {_OPTIONS}) -> Tensor[]",
    _run_gemm_list,
    _allocate_list,
)

_MOE_TENSORS = MoeCall._fields[1:-2]


def experts(call: MoeCall) -> torch.Tensor:
    options = _pack_options(call.options, call.options.out_dtype)
    return _experts(*map(_pack, call[1:-2]), call.quantizes, call.weights_on_input, *options)


def _run_experts(*arguments: Any) -> torch.Tensor:
    count = len(_MOE_TENSORS)
    fields: list[Any] = [*map(_unpack, arguments[:count]), *arguments[count : count + 2]]
    return moe.experts(MoeCall(_unpack_options(*arguments[count + 2 :]), *fields))


def _allocate_mix(*arguments: Any) -> torch.Tensor:
    (x,), down = arguments[0], arguments[_MOE_TENSORS.index("down")]
    return x.new_empty((x.shape[0], down[0].shape[1]), dtype=arguments[len(_MOE_TENSORS) + 2])


_experts = _define(
    f"experts({', '.join(f'Tensor[] {name}' for name in _MOE_TENSORS)}, "
    f"bool quantizes, bool weights_on_input, {_OPTIONS}) -> Tensor",
    _run_experts,
    _allocate_mix,
)


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool) -> NVFP4Tensor:
    given = [] if global_scale is None else [global_scale]
    return _unpack([*_quantize(gathered(x), global_scale, per_row), *given])


def _new_parts(make: Callable[..., NVFP4Tensor]) -> Callable[..., Parts]:
    """An op may not return its input, so a given global scale is left out."""

    def run(x: torch.Tensor, scale: torch.Tensor | None, per_row: bool) -> Parts:
        parts = _pack(make(x, scale, per_row))
        return parts if scale is None else parts[:2]

    return run


_quantize = _define(
    "quantize(Tensor x, Tensor? global_scale, bool per_row) -> Tensor[]",
    _new_parts(helper_kernels.quantize),
    _new_parts(uninitialized),
)


def _refuse_gradient(gradient: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> NoReturn:
    raise RuntimeError(NO_BACKWARD)


_define(
    "refuse_gradient(Tensor gradient, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_gradient,
    lambda gradient, shape, dtype: gradient.new_empty(shape, dtype=dtype),
)
