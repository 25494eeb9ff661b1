"""Wraps the methods of transformers' models that must know of NVFP4 layers.

They are wrapped on the base class, since `quantize_model` may be given a part of a model and cannot
reach the whole. A model with no NVFP4 layer behaves as before.
"""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from transformers import PreTrainedModel

from hybrid_fp4.api.quantize import concat, quantize
from hybrid_fp4.core.tensor import NVFP4Tensor, has_row_scales, take
from hybrid_fp4.hf import private
from hybrid_fp4.hf.dequantize import dequantize_model
from hybrid_fp4.hf.wrapping import wrap
from hybrid_fp4.nn import Linear
from hybrid_fp4.nn.projection import FLOATS, Projection
from hybrid_fp4.replace import originals
from hybrid_fp4.replace.layers import nvfp4_layers


@functools.cache
def wrap_methods() -> None:
    wrap(PreTrainedModel, "num_parameters", _num_parameters)
    wrap(PreTrainedModel, "get_expanded_tied_weights_keys", _ties)
    wrap(PreTrainedModel, private.RESIZE_HEAD_METHOD, _resized_head)
    wrap(PreTrainedModel, "dequantize", _dequantize)


def _dequantize(original: Callable[..., Any], model: Any, dtype: Any = None) -> Any:
    """`dtype` goes to the whole model, which could not run if only some layers had it."""
    if not nvfp4_layers(model):
        return original(model, dtype)
    if dtype not in (None, *FLOATS):
        raise TypeError(f"dtype must be one of {', '.join(map(str, FLOATS))}, got {dtype!r}")
    return dequantize_model(model if dtype is None else model.to(dtype))


def _num_parameters(
    original: Callable[..., int],
    model: Any,
    only_trainable: bool = False,
    *args: Any,
    **kwargs: Any,
) -> int:
    """transformers counts no buffers, and NVFP4 weights are buffers."""
    count = original(model, only_trainable, *args, **kwargs)
    if only_trainable:
        return count
    projections = (module for module in model.modules() if isinstance(module, Projection))
    return count + sum(projection.weight.shape.numel() for projection in projections)


def _ties(
    original: Callable[..., dict[str, str]], model: Any, *args: Any, **kwargs: Any
) -> dict[str, str]:
    """Drops an NVFP4 head's tie from a model that has others, such as T5 between its embeddings.

    The tie is kept in two cases, so that the layer raises its error. If it is the only tie,
    conversion had turned `tie_word_embeddings` off, so the user has asked for it again. If the
    shapes differ, the model has resized its embedding and relies on the tie to resize its head.
    """
    ties, modules = original(model, *args, **kwargs), model.named_modules(remove_duplicate=False)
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
    """Lets transformers resize a float copy, and then gives the old rows their bits back."""
    if not isinstance(old_lm_head, Linear):
        return original(model, old_lm_head, *args, **kwargs)
    head, weight = old_lm_head, old_lm_head.current_weight()
    in_floats = originals.float_linear(head, torch.float32)
    resized = original(model, in_floats, *args, **kwargs)
    if resized is in_floats:
        return head
    bias = None if head.bias is None else resized.bias.to(head.bias.dtype)
    return head.with_rows(_with_new_rows(weight, resized.weight.detach()), bias)


def _with_new_rows(weight: NVFP4Tensor, values: torch.Tensor) -> NVFP4Tensor:
    """Cuts or extends `weight` to the rows of `values`, which begins with the same rows.

    A checkpoint holds one global scale for a matrix, so new rows take that of the old ones.
    """
    rows = weight.shape[0]
    if len(values) <= rows:
        return take(weight, slice(len(values)))
    if has_row_scales(weight):
        return concat([weight, quantize(values[rows:])])
    joined = concat([weight, quantize(values[rows:], weight.global_scale)])
    return NVFP4Tensor(joined.data, joined.scales, weight.global_scale)
