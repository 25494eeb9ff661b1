"""Keeps, on each of our layers, the module that it replaced, without that module's weights.

`dequantize_model` fills it again, so that the model gets its own classes back.
"""

import copy
from typing import Any

import torch

from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.replace.layers import is_conv1d

_ATTRIBUTE = "_nvfp4_original"
# accelerate's hook is bound to the old module, and would keep its weights alive.
_DEVICE_HOOK = ("_hf_hook", "_old_forward", "forward")


def remember(layer: torch.nn.Module, old: torch.nn.Module) -> None:
    # A `torch.nn.Linear` is simply built anew.
    if isinstance(layer, Linear) and not is_conv1d(old):
        return
    empty = copy.copy(old)
    state = vars(empty)
    state |= {key: copy.copy(value) for key, value in state.items() if isinstance(value, dict)}
    for key in _DEVICE_HOOK:
        state.pop(key, None)
    empty._parameters.update(dict.fromkeys(empty._parameters))
    if not isinstance(layer, Experts):
        empty._modules.update(dict.fromkeys(empty._modules.keys() & layer._modules.keys()))
    vars(layer)[_ATTRIBUTE] = empty, _settings(layer)


def of(layer: torch.nn.Module) -> Any:
    """Returns None for a layer that replaced nothing, or that now computes something else."""
    empty, settings = vars(layer).get(_ATTRIBUTE, (None, None))
    return empty if settings == _settings(layer) else None


def float_linear(layer: Linear, dtype: torch.dtype) -> Any:
    """Returns a new, frozen float layer with the values of `layer`.

    It is a `Conv1D` if `layer` replaced one, since a checkpoint holds that weight transposed.
    """
    floats: Any
    values, original = layer.current_weight().dequantize(dtype), of(layer)
    with torch.device("meta"):
        if original is not None and is_conv1d(original):
            floats = type(original)(layer.out_features, layer.in_features)
            values = values.T.contiguous()
        else:
            floats = torch.nn.Linear(layer.in_features, layer.out_features, bias=False)
    floats.weight = torch.nn.Parameter(values, requires_grad=False)
    if (bias := layer.bias) is not None:
        floats.bias = torch.nn.Parameter(bias.detach().to(dtype, copy=True), requires_grad=False)
    # Without this mark, transformers would draw a new weight when the layer joins a new model.
    floats._is_hf_initialized = True
    return floats


def _settings(layer: torch.nn.Module) -> tuple[Any, ...]:
    """What a user may change in a layer, and the module that it replaced could not follow."""
    if isinstance(layer, Experts):
        biases = [name for name, _ in layer.named_parameters(recurse=False)]
        return layer.activation, layer.weights_on_input, biases
    if isinstance(layer, Linear):
        return (layer.bias is None,)
    return (getattr(layer, "activation", None),)
