"""The custom ops that stand for our calls in a traced graph. Eager calls skip them.

Each public function here packs a call into an op's arguments. The op unpacks them again, and makes
the eager call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hybrid_fp4.api import autograd, eager, moe, validate
from hybrid_fp4.api.call import Call, ListCall, MoeCall
from hybrid_fp4.api.op_library import (
    OPTIONS,
    Parts,
    define,
    pack,
    pack_options,
    unpack,
    unpack_options,
)
from hybrid_fp4.core.tensor import NVFP4Tensor, uninitialized
from hybrid_fp4.core.wrappers import copy_into, gathered
from hybrid_fp4.dispatch import helper_kernels


def _deliver(result: torch.Tensor, out: torch.Tensor | None) -> torch.Tensor:
    return result if out is None else copy_into(out, result)


def gemm(call: Call) -> torch.Tensor:
    options, a, b, out, bias, offsets, b2, bias2 = call
    dtype = validate.check_call(call).out_dtype
    if out is not None:
        validate.check_untracked("out", out)
    result = _gemm(*map(pack, (a, b, bias, offsets, b2, bias2)), *pack_options(options, dtype))
    return _deliver(autograd.track_gemm(result, call), out)


def _run_gemm(*arguments: Any) -> torch.Tensor:
    a, b, *others = map(unpack, arguments[:6])
    return eager.gemm(Call(unpack_options(*arguments[6:]), a, b, None, *others))


_gemm = define(
    "gemm(Tensor[] a, Tensor[] b, Tensor[] bias, Tensor[] offsets, Tensor[] b2, Tensor[] bias2, "
    f"{OPTIONS}) -> Tensor",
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
    parts = [[part for value in values for part in pack(value)] for values in (a, b, biases)]
    biased = [index for index, own in enumerate(biases) if own is not None]
    results = _gemm_list(*parts, biased, *pack_options(options, dtype))
    results = autograd.track_list(results, call)
    return [_deliver(result, out[index] if out else None) for index, result in enumerate(results)]


def _unpack_groups(a: Parts, b: Parts) -> tuple[list[Any], list[Any]]:
    step = len(a) * 3 // len(b)
    return (
        [unpack(a[first : first + step]) for first in range(0, len(a), step)],
        [unpack(b[first : first + 3]) for first in range(0, len(b), 3)],
    )


def _run_gemm_list(
    a: Parts, b: Parts, biases: Parts, biased: Sequence[int], *options: Any
) -> Parts:
    all_a, all_b = _unpack_groups(a, b)
    by_group = dict(zip(biased, biases, strict=True))
    bias = list(map(by_group.get, range(len(all_a)))) if biases else None
    return eager.gemm_list(ListCall(unpack_options(*options), all_a, all_b, None, bias))


def _allocate_list(a: Parts, b: Parts, *others: Any) -> Parts:
    return [
        b[0].new_empty((rows.shape[0], weights.shape[0]), dtype=others[2])
        for rows, weights in zip(*_unpack_groups(a, b), strict=True)
    ]


# torch does not look inside a `Tensor[]?`, so a wrapper in one would reach the kernels.
_gemm_list = define(
    f"gemm_list(Tensor[] a, Tensor[] b, Tensor[] biases, int[] biased, {OPTIONS}) -> Tensor[]",
    _run_gemm_list,
    _allocate_list,
)

_MOE_TENSORS = MoeCall._fields[1:-2]


def experts(call: MoeCall) -> torch.Tensor:
    options = pack_options(call.options, call.options.out_dtype)
    return _experts(*map(pack, call[1:-2]), call.quantizes, call.weights_on_input, *options)


def _run_experts(*arguments: Any) -> torch.Tensor:
    count = len(_MOE_TENSORS)
    fields: list[Any] = [*map(unpack, arguments[:count]), *arguments[count : count + 2]]
    return moe.experts(MoeCall(unpack_options(*arguments[count + 2 :]), *fields))


def _allocate_mix(*arguments: Any) -> torch.Tensor:
    (x,), down = arguments[0], arguments[_MOE_TENSORS.index("down")]
    return x.new_empty((x.shape[0], down[0].shape[1]), dtype=arguments[len(_MOE_TENSORS) + 2])


_experts = define(
    f"experts({', '.join(f'Tensor[] {name}' for name in _MOE_TENSORS)}, "
    f"bool quantizes, bool weights_on_input, {OPTIONS}) -> Tensor",
    _run_experts,
    _allocate_mix,
)


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool) -> NVFP4Tensor:
    given = [] if global_scale is None else [global_scale]
    return unpack([*_quantize(gathered(x), global_scale, per_row), *given])


def _new_parts(make: Callable[..., NVFP4Tensor]) -> Callable[..., Parts]:
    """An op may not return its input, so a given global scale is left out."""

    def run(x: torch.Tensor, scale: torch.Tensor | None, per_row: bool) -> Parts:
        parts = pack(make(x, scale, per_row))
        return parts if scale is None else parts[:2]

    return run


_quantize = define(
    "quantize(Tensor x, Tensor? global_scale, bool per_row) -> Tensor[]",
    _new_parts(helper_kernels.quantize),
    _new_parts(uninitialized),
)
