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


def _settings(layer: torch.nn.Module) -> tuple[Any, ...]:
    """What a user may change in a layer, and the module that it replaced could not follow."""
    if isinstance(layer, Experts):
        biases = [name for name, _ in layer.named_parameters(recurse=False)]
        return layer.activation, layer.weights_on_input, biases
    if isinstance(layer, Linear):
        return (layer.bias is None,)
    return (getattr(layer, "activation", None),)
