"""Merges an adapter into an NVFP4 layer, which turns it into a float one.

An update is far smaller than a step between two codes, so rounding the sum to NVFP4 again would
erase most of it. The NVFP4 layer is set aside, and unmerging brings it back bit for bit.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hybrid_fp4.convert.adapters import BASE_LAYER, innermost_wrapper, plain_name
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.replace import install, originals
from hybrid_fp4.replace.layers import is_conv1d, nvfp4_layers, record_outcome

_SET_ASIDE = "_nvfp4_layer"
_MERGED = "an adapter was merged into it"


def merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Stands for the `merge` of one of peft's layers, and lets that work on floats."""
    holder = innermost_wrapper(wrapper)
    layer = holder.base_layer
    if not isinstance(layer, Linear):
        with _in_the_adapters_order(wrapper, layer):
            return type(wrapper).merge(wrapper, *args, **kwargs)
    before, floats = list(wrapper.merged_adapters), originals.float_linear(layer, torch.float32)
    if layer.bias is not None:
        floats.bias.requires_grad_(layer.bias.requires_grad)
    install.put_back(holder, BASE_LAYER, floats)
    try:
        with _in_the_adapters_order(wrapper, floats):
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
        with _in_the_adapters_order(wrapper, current):
            return type(wrapper).unmerge(wrapper)
    # The model may have been moved or cast in the meantime.
    layer.to(current.weight.device).train(current.training)
    if current.weight.dtype != layer.float_type:
        layer.to(current.weight.dtype)
    holder.base_layer = layer
    wrapper.merged_adapters.clear()
    del vars(wrapper)[_SET_ASIDE]


def unload(original: Callable[..., Any], tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands for `merge_and_unload` and `unload`, and updates what the model says of its layers."""
    converted = [
        plain_name(name)
        for name, module in tuner.model.named_modules()
        if isinstance(module, (Linear, Experts)) or _SET_ASIDE in vars(module)
    ]
    model = original(tuner, *args, **kwargs)
    left = nvfp4_layers(model)
    merged = [name for name in converted if name not in left]
    if not merged:
        return model
    skipped = getattr(model, "nvfp4_skipped", {}) | dict.fromkeys(merged, _MERGED)
    if getattr(getattr(model, "config", None), "quantization_config", None):
        from hybrid_fp4.hf import float_model, save

        save.update_config(model, model)
        if not left:
            float_model.forget_quantization(model)
    _restore_mlps(model)
    record_outcome(model, skipped)
    return model


def _restore_mlps(model: torch.nn.Module) -> None:
    """Around three float layers, a `GatedMLP` is only slower than the module that it replaced."""
    for name, module in list(model.named_modules(remove_duplicate=False))[1:]:
        is_spent = isinstance(module, GatedMLP) and not nvfp4_layers(module)
        if is_spent and (restored := originals.of(module)) is not None:
            restored._modules.update(module._modules)
            install.put_back(model, name, restored)


@contextlib.contextmanager
def _in_the_adapters_order(wrapper: Any, layer: Any) -> Iterator[None]:
    """An adapter takes the weight for [K, N] only if it was put on a `Conv1D` before conversion."""
    is_turned = getattr(wrapper, "fan_in_fan_out", False)
    if isinstance(layer, Linear) or is_turned == is_conv1d(layer):
        yield
        return
    layer.weight.data = layer.weight.data.T
    try:
        yield
    finally:
        layer.weight.data = layer.weight.data.T.contiguous()
