"""Merges an adapter into an NVFP4 layer, which turns it into a `torch.nn.Linear`.

An update is far smaller than a step between two codes, so rounding the sum to NVFP4 again would
erase most of it. The NVFP4 layer is set aside, and unmerging brings it back bit for bit.
"""

from typing import Any

import torch

from hybrid_fp4.convert.adapters import BASE_LAYER, innermost_wrapper
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn import Linear
from hybrid_fp4.replace import install

_SET_ASIDE = "_nvfp4_layer"


def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Stands for the `merge` of one of peft's layers, and lets that work on floats."""
    holder = innermost_wrapper(wrapper)
    layer = holder.base_layer
    if not isinstance(layer, Linear):
        return type(wrapper).merge(wrapper, *args, **kwargs)
    before, floats = list(wrapper.merged_adapters), _in_fp32(layer)
    install.replace(holder, BASE_LAYER, floats)
    try:
        type(wrapper).merge(wrapper, *args, **kwargs)
    except BaseException:
        wrapper.merged_adapters[:] = before
        raise
    finally:
        if wrapper.merged_adapters == before:
            holder.base_layer = layer
    if holder.base_layer is floats:
        # Only now is the sum rounded, and so only once.
        floats.to(layer.float_type or torch.get_default_dtype())
        # If the layer had adapters in it when it was quantized, there is no way back to the base.
        vars(wrapper)[_SET_ASIDE] = None if before else layer


def unmerge(wrapper: Any) -> None:
    """Stands for the `unmerge` of one of peft's layers."""
    holder = innermost_wrapper(wrapper)
    current, layer = holder.base_layer, vars(wrapper).get(_SET_ASIDE)
    if layer is None:
        if wrapper.merged_adapters and isinstance(current, Linear):
            raise UnsupportedError(
                "an adapter that was merged before quantize_model cannot be taken out of the NVFP4 "
                "weight"
            )
        return type(wrapper).unmerge(wrapper)
    # The model may have been moved or cast in the meantime.
    layer.to(current.weight.device).train(current.training)
    if current.weight.dtype != layer.float_type:
        layer.to(current.weight.dtype)
    holder.base_layer = layer
    wrapper.merged_adapters.clear()
    del vars(wrapper)[_SET_ASIDE]


def _in_fp32(layer: Linear) -> torch.nn.Linear:
    floats = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    floats.weight = torch.nn.Parameter(layer.current_weight().dequantize(), requires_grad=False)
    if (bias := layer.bias) is not None:
        floats.bias = torch.nn.Parameter(bias.detach().float().clone(), bias.requires_grad)
    return floats
