"""Gives the result of a GEMM or of an MoE layer its backward pass.

The forward pass is the same with and without gradients, so training sees the bits that inference
will. Its result is linked to the inputs afterwards.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from hybrid_fp4.api import backward, eager, moe_backward, op_library
from hybrid_fp4.api.call import Call, ListCall, MoeCall, Options
from hybrid_fp4.api.derivatives import as_last_derivatives, refuse_second_derivative
from hybrid_fp4.api.op_library import OPTIONS, Parts, define, pack, pack_options, unpack_options
from hybrid_fp4.api.straight_through import TrackedNVFP4Tensor, needs_gradient
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core import private
from hybrid_fp4.core.tensor import NVFP4Tensor, unchecked
from hybrid_fp4.core.wrappers import gathered
from hybrid_fp4.dispatch.backward import input_gradient

_GEMM_FIELDS, _MOE_FIELDS = Call._fields[1:], MoeCall._fields[1:-2]
_A, _B = map(_GEMM_FIELDS.index, ("a", "b"))
_GEMM_INPUTS = tuple(map(_GEMM_FIELDS.index, ("a", "bias", "bias2")))
_MOE_INPUTS = tuple(map(_MOE_FIELDS.index, ("x", "weights", "bias", "bias2", "down_bias")))

Recipe = tuple[Any, ...]
"""All of a call but its tensors, in types that an op takes. `_RECIPE` names the items.

`wanted` has the fields that get a gradient, and `counts` each field's number of saved tensors.
`flags` are the last two fields of a `MoeCall`, and empty for a GEMM.
"""
_RECIPE = f"int[] wanted, int[] counts, bool[] flags, {OPTIONS}"


def gemm(call: Call) -> torch.Tensor:
    """Runs a plain GEMM on real tensors, with a backward pass if an input needs a gradient."""
    result = eager.gemm(call)
    options, a, b, out, bias = call[:5]
    if out is None and options.activation is None and tracks_only_a(a, b, bias):
        return link_to_a(a, (result, b, options.backend))
    return track_gemm(result, call)


def tracks_only_a(a: Any, weights: NVFP4Tensor, bias: Any) -> bool:
    """Whether `link_to_a` can give a GEMM its backward pass, as it can under an adapter."""
    return (
        type(a) is torch.Tensor
        and a.requires_grad
        and (bias is None or not getattr(bias, "requires_grad", False))
        and torch.is_grad_enabled()
        # autograd cannot save what was made in inference mode.
        and not weights.data.is_inference()
        and not weights.scales.is_inference()
        and not weights.global_scale.is_inference()
    )


def track_gemm(result: torch.Tensor, call: Call) -> torch.Tensor:
    """Returns `result`, with a backward pass if an input needs a gradient."""
    if not torch.is_grad_enabled() or not _may_be_tracked((call.a, call.bias, call.bias2)):
        return result
    fields: list[Any] = list(call[1:])
    wanted, inputs = _inputs_among(fields, _GEMM_INPUTS)
    if not wanted:
        return result
    fields[_GEMM_FIELDS.index("out")] = None
    if call.options.activation is None:
        fields[_A] = None
    dtype = inputs[0].dtype if wanted[0] == _A else result.dtype
    return _link(result, inputs, fields, wanted, [], pack_options(call.options, dtype))


def track_list(results: list[torch.Tensor], call: ListCall) -> list[torch.Tensor]:
    if not torch.is_grad_enabled():
        return results
    options, a, b, _, biases = call
    if not _may_be_tracked((*a, *biases) if biases else a):
        return results
    groups = zip(results, a, b, biases or (None,) * len(a), strict=True)
    return [track_gemm(y, Call(options, rows, own, None, bias)) for y, rows, own, bias in groups]


def track_experts(result: torch.Tensor, call: MoeCall) -> torch.Tensor:
    if not torch.is_grad_enabled() or not _may_be_tracked(
        (call.x, call.weights, call.bias, call.bias2, call.down_bias)
    ):
        return result
    fields: list[Any] = list(call[1:-2])
    wanted, inputs = _inputs_among(fields, _MOE_INPUTS)
    if not wanted:
        return result
    options = pack_options(call.options, result.dtype)
    return _link(result, inputs, fields, wanted, [call.quantizes, call.weights_on_input], options)


def _may_be_tracked(values: Sequence[Any]) -> bool:
    """A quick test for inference that runs without `no_grad`."""
    for value in values:
        if value is not None and getattr(value, "requires_grad", False):
            return True
    return private.has_transforms()


def _source_is_tracked(value: Any) -> bool:
    if value is None or isinstance(value, NVFP4Tensor):
        return isinstance(value, TrackedNVFP4Tensor)
    return needs_gradient(value)


def _inputs_among(
    fields: Sequence[Any], candidates: Sequence[int]
) -> tuple[list[int], list[torch.Tensor]]:
    wanted = [index for index in candidates if _source_is_tracked(fields[index])]
    values = [fields[index] for index in wanted]
    return wanted, [
        gathered(value.source if isinstance(value, TrackedNVFP4Tensor) else value)
        for value in values
    ]


def _recipe(
    fields: Sequence[Any], wanted: list[int], flags: list[bool], options: tuple[Any, ...]
) -> tuple[Parts, Recipe]:
    packed = [pack(field) for field in fields]
    parts = [part for own in packed for part in own]
    return parts, (wanted, [len(own) for own in packed], flags, *options)


def _link(
    result: torch.Tensor,
    inputs: list[torch.Tensor],
    fields: Sequence[Any],
    wanted: list[int],
    flags: list[bool],
    options: tuple[Any, ...],
) -> torch.Tensor:
    parts, recipe = _recipe(fields, wanted, flags, options)
    if not is_traced(result, *inputs):
        return _Link.apply(result, recipe, parts, *inputs)
    if torch.compiler.is_exporting():
        return _exported_link(result, inputs, parts, *recipe)
    # Dynamo refuses a tensor that is given twice, as one bias or weight for gate and up would be.
    distinct = [tensor.view_as(tensor) for tensor in (*inputs, *parts)]
    return _TracedLink.apply(result, _Opaque(recipe), *distinct)


class _LinearLink(torch.autograd.Function):
    """The GEMM under an adapter, where only `a` gets a gradient. It needs no recipe.

    The host bounds an eager training step, and this costs it far less than `_Link` does.
    """

    @staticmethod
    def forward(
        ctx: Any, a: torch.Tensor, others: tuple[torch.Tensor, NVFP4Tensor, str]
    ) -> torch.Tensor:
        # Inside a tuple, the result is no input for autograd, and so can be returned as it is.
        result, weights, ctx.backend = others
        ctx.dtype = a.dtype
        ctx.save_for_backward(weights.data, weights.scales, weights.global_scale)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        refuse_second_derivative()
        weights = unchecked(*ctx.saved_tensors)
        if gradient.dtype is ctx.dtype and not is_traced(gradient):
            return input_gradient(gradient, weights, None, ctx.backend), None
        options = pack_options(Options(None, None, False, ctx.backend), ctx.dtype)
        fields = [weights if index == _B else None for index in range(len(_GEMM_FIELDS))]
        parts, recipe = _recipe(fields, [_A], [], options)
        return *_gradients(gradient, parts, *recipe), None


link_to_a = private.eager_apply(_LinearLink)
"""Takes `a` and a tuple of the GEMM's result, its weights and its back end. Returns the result."""


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, result: torch.Tensor, recipe: Recipe, parts: Parts, *inputs: torch.Tensor
    ) -> torch.Tensor:
        ctx.mark_dirty(result)
        # autograd cannot save what was made in inference mode, as a loaded model may have been.
        ctx.recipe, ctx.unsaved = recipe, [part if part.is_inference() else None for part in parts]
        ctx.save_for_backward(*(None if part.is_inference() else part for part in parts))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        refuse_second_derivative()
        pairs = zip(ctx.saved_tensors, ctx.unsaved, strict=True)
        parts = [other if saved is None else saved for saved, other in pairs]
        run = _gradients if is_traced(gradient, *parts) else _run_gradients
        # If the result is an `out` inside a tracked tensor, what it overwrote has no gradient.
        overwritten = torch.zeros_like(gradient) if ctx.needs_input_grad[0] else None
        return overwritten, None, None, *run(gradient, parts, *ctx.recipe)


class _Opaque:
    """Hides a recipe from `torch.vmap`, which would take its lists for batches of arguments."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


class _TracedLink(torch.autograd.Function):
    """The same in the form that compilers and `torch.func` take, which costs the host more."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: torch.Tensor, hidden: _Opaque, *tensors: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.recipe = inputs[1].recipe
        wanted, counts = ctx.recipe[:2]
        # A GEMM that keeps no `a` is linear, so its gradients depend on none of its inputs.
        ctx.sources = len(wanted) if counts[_A] else 0
        ctx.save_for_backward(*inputs[2 + len(wanted) - ctx.sources :])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        sources, parts = saved[: ctx.sources], list(saved[ctx.sources :])
        found = _gradients(gradient.detach(), parts, *ctx.recipe)
        return None, None, *as_last_derivatives(found, gradient, *sources), *[None] * len(parts)


def _fields_of(parts: Parts, counts: Sequence[int]) -> list[Parts]:
    ends = itertools.accumulate(counts)
    return [parts[end - count : end] for end, count in zip(ends, counts, strict=True)]


def _run_gradients(
    gradient: torch.Tensor,
    parts: Parts,
    wanted: Sequence[int],
    counts: Sequence[int],
    flags: Sequence[bool],
    *options: Any,
) -> Parts:
    fields = [op_library.unpack(own) for own in _fields_of(parts, counts)]
    names = [(_MOE_FIELDS if flags else _GEMM_FIELDS)[index] for index in wanted]
    if flags:
        fields += flags
        found = moe_backward.experts(MoeCall(unpack_options(*options), *fields), gradient, names)
    else:
        found = backward.gemm(Call(unpack_options(*options), *fields), gradient, names)
    return [found[name].contiguous() for name in names]


def _allocate_gradients(
    gradient: torch.Tensor,
    parts: Parts,
    wanted: Sequence[int],
    counts: Sequence[int],
    flags: Sequence[bool],
    dtype: torch.dtype,
    *options: Any,
) -> Parts:
    fields = _fields_of(parts, counts)
    return [
        fields[index][0].new_empty(fields[index][0].shape)
        if flags or index != _A
        else gradient.new_empty((*gradient.shape[:-1], 2 * fields[_B][0].shape[-1]), dtype=dtype)
        for index in wanted
    ]


_gradients = define(
    f"gradients(Tensor gradient, Tensor[] parts, {_RECIPE}) -> Tensor[]",
    torch.no_grad()(_run_gradients),
    _allocate_gradients,
)


def _save_for_export(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.recipe = inputs[3:]
    ctx.save_for_backward(*inputs[2])


def _backward_of_export(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    refuse_second_derivative()
    parts = list(ctx.saved_tensors)
    # torch takes an empty list for one of tensors, and then wants a list of gradients for it.
    others: list[Any] = [[] if item == [] else None for item in ctx.recipe]
    return None, _gradients(gradient, parts, *ctx.recipe), [None] * len(parts), *others


# An exported program keeps only the forward pass of an autograd function, but it keeps an op whole.
_exported_link = define(
    f"link(Tensor result, Tensor[] inputs, Tensor[] parts, {_RECIPE}) -> Tensor",
    lambda result, *others: result.clone(),
    lambda result, *others: torch.empty_like(result),
)
torch.library.register_autograd(
    _exported_link, _backward_of_export, setup_context=_save_for_export, lib=op_library.LIBRARY
)
