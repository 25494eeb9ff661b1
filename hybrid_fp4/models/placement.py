"""Putting our layers into a model, whose modules accelerate may have spread over devices."""

import sys
from typing import Any

import torch

from hybrid_fp4.core import private
from hybrid_fp4.nn import Experts, Linear

Module = torch.nn.Module


class Llama4Moe(torch.nn.Module):
    """transformers' block gives every token to every expert. This one gives it to its picks."""

    def __init__(self, block: Any, experts: Experts) -> None:
        super().__init__()
        self.experts, self.router, self.shared_expert = experts, block.router, block.shared_expert
        self.top_k = block.top_k

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = hidden_states.flatten(0, -2)
        scores, logits = self.router(tokens)
        weights, index = scores.topk(self.top_k)
        return self.shared_expert(tokens) + self.experts(tokens, index, weights), logits


def has_hooks(module: Module) -> bool:
    """Whether it has one that a replacement would not call. accelerate's is handed on."""
    if (hook := _device_hook(module)) is None:
        return private.has_hooks(module)
    is_ours_to_move = type(hook).__name__ == "AlignDevicesHook"
    return bool(module._forward_hooks or module._forward_pre_hooks) or not is_ours_to_move


def is_offloaded(module: Module) -> bool:
    return getattr(_device_hook(module), "offload", False)


def replace(model: Module, name: str, layer: Module) -> None:
    """Llama 4's experts take their block with them."""
    if isinstance(layer, Experts) and layer.weights_on_input:
        name = name.rpartition(".")[0]
        layer = Llama4Moe(model.get_submodule(name), layer)
    old: Any = model.get_submodule(name)
    if isinstance(layer, Linear):
        layer.stand_in_for(name, old.weight.dtype)
    if "transformers.modeling_utils" in sys.modules:
        from hybrid_fp4.models.methods import wrap_methods

        wrap_methods()
    if (hook := _device_hook(old)) is not None and _device_hook(layer) is None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    layer.train(old.training)
    model.set_submodule(name, layer)


def lift_device_hooks(parent: Module) -> None:
    """Gives the parent the hook of its children, which lie on one device, so that it can skip
    their `forward`."""
    for child in parent.children():
        if (hook := _device_hook(child)) is not None:
            from accelerate.hooks import add_hook_to_module, remove_hook_from_module

            remove_hook_from_module(child)
            vars(child).pop("forward", None)
            if _device_hook(parent) is None:
                add_hook_to_module(parent, hook)


def _device_hook(module: Module) -> Any:
    return getattr(module, "_hf_hook", None)
