"""The methods of a transformers model that need to know of NVFP4 layers.

They are wrapped for all models, since a converted part cannot reach the whole, and they do as
before for a model with no such layer.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from transformers import PreTrainedModel

from hybrid_fp4.api.quantize import concat, quantize
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales, take
from hybrid_fp4.nn import Linear
from hybrid_fp4.nn.projection import Projection


@functools.cache
def wrap_methods() -> None:
    methods: dict[str, Callable[..., Any]] = {
        "num_parameters": _count,
        "get_expanded_tied_weights_keys": _ties,
        "_get_resized_lm_head": _resized_head,
    }
    for name, method in methods.items():
        setattr(PreTrainedModel, name, _around(getattr(PreTrainedModel, name), method))


def _around(original: Callable[..., Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapped(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(functools.partial(original, model), model, *args, **kwargs)

    return wrapped


def _count(
    original: Callable[..., int],
    model: Any,
    only_trainable: bool = False,
    *args: Any,
    **kwargs: Any,
) -> int:
    """transformers counts no buffers, and NVFP4 weights are buffers."""
    count = original(only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    projections = (module for module in model.modules() if isinstance(module, Projection))
    return count + sum(projection.weight.shape.numel() for projection in projections)


def _ties(
    original: Callable[..., dict[str, str]], model: Any, *args: Any, **kwargs: Any
) -> dict[str, str]:
    """A model such as T5 has one flag for all ties, which stays on for the sake of its embeddings.

    Where an NVFP4 head is all that could be tied, conversion turns the flag off. So if it is on, a
    user has asked for that tie, and is to get the layer's error. So is a model that has resized
    its embeddings and counts on the tie to resize its head.
    """
    ties, modules = original(*args, **kwargs), model.named_modules(remove_duplicate=False)
    packed = {f"{name}.weight" for name, module in modules if isinstance(module, Linear)}
    others = {
        target: source
        for target, source in ties.items()
        if target not in packed
        or attrgetter(target)(model).shape != attrgetter(source)(model).shape
    }
    return others or ties


def _resized_head(
    original: Callable[..., Any], model: Any, old_lm_head: Any, *args: Any, **kwargs: Any
) -> Any:
    """transformers resizes a float copy. Then the old rows get their bits back."""
    if not isinstance(old_lm_head, Linear):
        return original(old_lm_head, *args, **kwargs)
    head, weight = old_lm_head, old_lm_head.current_weight()
    in_floats: Any = torch.nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    in_floats.weight = torch.nn.Parameter(weight.dequantize(), requires_grad=False)
    in_floats.bias = head.bias
    resized = original(in_floats, *args, **kwargs)
    if resized is in_floats:
        return head
    bias = None if head.bias is None else resized.bias.to(head.bias.dtype)
    return head.with_rows(_with_new_rows(weight, resized.weight.detach()), bias)


def _with_new_rows(weight: NVFP4Tensor, values: torch.Tensor) -> NVFP4Tensor:
    """The first rows of `values` are those of `weight`.

    A checkpoint holds one global scale for a matrix, so the new rows take that of the old ones.
    """
    rows = weight.shape[0]
    if len(values) <= rows:
        return take(weight, slice(len(values)))
    if has_row_scales(weight):
        return concat([weight, quantize(values[rows:])])
    joined = concat([weight, quantize(values[rows:], weight.global_scale)])
    return NVFP4Tensor(joined.data, joined.scales, weight.global_scale)
