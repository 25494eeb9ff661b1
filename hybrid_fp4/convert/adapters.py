"""Recognizes adapters such as LoRA. They stay in floats, and the layer under one is converted."""

import copy
import re
from types import SimpleNamespace
from typing import Any

import torch

from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.replace.layers import is_linear, weight_matrix

_BASE_LAYER = "base_layer"
# The names of the children in which peft's modules hold what they adapt.
_ADAPTED = (_BASE_LAYER, "base_model", "model", "lora_model")
_LORA = re.compile(r"(^|_)lora(_|$)", re.IGNORECASE)


def plain_name(name: str) -> str:
    """Returns the name that the layer had before an adapter wrapped it."""
    return name.replace(f".{_BASE_LAYER}", "")


def wrappers_of(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    """Returns the adapters around the layer `name`, innermost first."""
    wrappers = []
    while name.rpartition(".")[2] == _BASE_LAYER:
        name = name.rpartition(".")[0]
        wrappers.append(model.get_submodule(name))
    return wrappers


def is_in_adapter(model: torch.nn.Module, name: str) -> bool:
    """Whether the layer is an adapter's own: inside a peft class, or with "lora" in its name."""
    parent = model
    for part in name.split("."):
        if part not in _ADAPTED and (_is_from_peft(parent) or _LORA.search(part)):
            return True
        parent = parent.get_submodule(part)
    return False


def _is_from_peft(module: torch.nn.Module) -> bool:
    is_defined_there = any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)
    return is_defined_there or hasattr(type(module), "adapter_layer_names")


def needs_float_weight(wrapper: Any) -> bool:
    """Whether an adapter reads its base layer's weight, as DoRA does.

    peft has dozens of methods and options, so the adapter is tried on a layer that hides its
    weight. The trial runs on a shallow copy, with all of the layer's adapters switched on.
    """
    layer = wrapper
    while hasattr(layer, _BASE_LAYER):
        layer = layer.base_layer
    if not is_linear(layer):
        return True
    modes = {module: module.training for module in wrapper.modules()}
    try:
        trial = copy.copy(wrapper)
        vars(trial)["_modules"] = wrapper._modules | {_BASE_LAYER: _HiddenWeight(layer)}
        if _is_from_peft(wrapper):
            trial._active_adapter = wrapper._all_available_adapter_names()
            trial._disable_adapters, trial.merged_adapters = False, []
        with torch.no_grad():
            # The instance may have a `forward` from accelerate, which is bound to the original.
            type(trial).forward(trial.eval(), torch.zeros_like(weight_matrix(layer)[None, :1]))
    except Exception:  # Each kind of adapter fails in its own way.
        return True
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    return False


def forbid_merging(wrapper: torch.nn.Module) -> None:
    """peft would take the codes of an NVFP4 weight for its values, and could overwrite them."""
    if _is_from_peft(wrapper):
        vars(wrapper)["merge"] = _refuse_merging
        if getattr(wrapper, "merged", False):
            vars(wrapper)["unmerge"] = _refuse_merging


def _refuse_merging(*args: Any, **kwargs: Any) -> None:
    raise UnsupportedError(
        "an adapter cannot be merged into an NVFP4 weight, or out of one; do that before "
        "quantize_model"
    )


class _HiddenWeight(torch.nn.Module):
    """Has the shapes and types of a linear layer, and none of its weight's values."""

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = weight_matrix(layer).shape
        self.bias = layer.bias
        weight = layer.weight
        self.weight = SimpleNamespace(dtype=weight.dtype, device=weight.device, shape=weight.shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)
