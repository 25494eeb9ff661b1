"""Recognizes adapters such as LoRA. They stay in floats, and the layer under one is converted."""

import copy
import re
from typing import Any

import torch

from hybrid_fp4.replace.layers import is_conv1d, is_linear

BASE_LAYER = "base_layer"
ORIGINAL_MODULE = "original_module"
"""The child that holds a module of `modules_to_save`, beside the copies that train."""
# The names of the children in which peft's modules hold what they adapt.
_ADAPTED = (BASE_LAYER, "base_model", "model", "lora_model")
_LORA = re.compile(r"(^|_)lora(_|$)", re.IGNORECASE)


def plain_name(name: str) -> str:
    """Returns the name that the layer had before an adapter wrapped it."""
    return name.replace(f".{BASE_LAYER}", "").replace(f".{ORIGINAL_MODULE}", "")


def wrappers_of(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    """Returns the adapters around the layer `name`, innermost first."""
    wrappers = []
    while name.rpartition(".")[2] == BASE_LAYER:
        name = name.rpartition(".")[0]
        wrappers.append(model.get_submodule(name))
    return wrappers


def innermost_wrapper(wrapper: Any) -> Any:
    """Adapters may be nested. Returns the one whose `base_layer` is the adapted layer itself."""
    while hasattr(wrapper.base_layer, BASE_LAYER):
        wrapper = wrapper.base_layer
    return wrapper


def is_in_adapter(model: torch.nn.Module, name: str) -> bool:
    """Whether the layer is an adapter's own: inside a peft class, or with "lora" in its name."""
    parent = model
    for part in name.split("."):
        if part not in _ADAPTED and (is_from_peft(parent) or _LORA.search(part)):
            return True
        parent = parent.get_submodule(part)
    return False


def is_from_peft(module: torch.nn.Module) -> bool:
    is_defined_there = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
    return is_defined_there or hasattr(type(module), "adapter_layer_names")


def needs_float_weight(wrapper: Any) -> bool:
    """Whether an adapter reads its base layer's weight, as DoRA does."""
    layer = innermost_wrapper(wrapper).base_layer
    return not is_linear(layer) or trial_error(wrapper) is not None


def trial_error(wrapper: Any) -> Exception | None:
    """What an adapter raises, if anything, over a linear layer that hides its weight.

    peft has dozens of methods and options, so they are tried and not listed. The trial runs on a
    shallow copy, with all of the layer's adapters switched on.
    """
    layer = _LayerOfZeros(innermost_wrapper(wrapper).base_layer)
    x = torch.zeros(1, 1, layer.in_features, dtype=layer.weight.dtype, device=layer.weight.device)
    modes = {module: module.training for module in wrapper.modules()}
    try:
        trial = copy.copy(wrapper)
        vars(trial)["_modules"] = wrapper._modules | {BASE_LAYER: layer}
        if is_from_peft(wrapper):
            trial._active_adapter = wrapper._all_available_adapter_names()
            trial._disable_adapters, trial.merged_adapters = False, []
        with torch.no_grad():
            # The instance may have a `forward` from accelerate, which is bound to the original.
            type(trial).forward(trial.eval(), x)
    except Exception as error:  # Each kind of adapter fails in its own way.
        return error
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return None


class HiddenNVFP4Weight:
    """Has the shape, type and device of a weight. Any use of its values raises an error."""

    __slots__ = ("device", "dtype", "requires_grad", "shape")
    ndim = 2

    def __init__(self, weight: Any, dtype: Any) -> None:
        self.shape, self.device, self.dtype = weight.shape, weight.device, dtype
        self.requires_grad = False

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]


class _LayerOfZeros(torch.nn.Linear):
    """Has the shapes and types of a linear layer, and none of its weight's values."""

    def __init__(self, layer: Any) -> None:
        torch.nn.Module.__init__(self)
        shape = (
            (layer.nf, layer.nx) if is_conv1d(layer) else (layer.out_features, layer.in_features)
        )
        self.out_features, self.in_features = shape
        self.bias = layer.bias
        vars(self)["weight"] = HiddenNVFP4Weight(layer.weight, layer.weight.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)
