"""Puts a new layer into a model, with the device hook that accelerate gave the old one."""

from typing import Any

import torch

from hybrid_fp4.core import private
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.replace import originals

Module = torch.nn.Module


class Llama4Moe(torch.nn.Module):
    """Replaces Llama 4's MoE block, which sends every token to every expert, with a sparse one."""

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
    """Whether the module has a hook that a replacement would lose. A device hook is moved."""
    if (hook := _device_hook(module)) is None:
        return private.has_hooks(module)
    can_be_moved = type(hook).__name__ == "AlignDevicesHook"
    return bool(module._forward_hooks or module._forward_pre_hooks) or not can_be_moved


def is_offloaded(module: Module) -> bool:
    return getattr(_device_hook(module), "offload", False)


def replace(model: Module, name: str, layer: Module) -> None:
    """Puts `layer` in the place of the module `name`. Llama 4's experts replace its parent too."""
    old: Any = model.get_submodule(name)
    originals.remember(layer, old)
    if isinstance(layer, Linear):
        layer.stand_in_for(name, old.weight.dtype)
        if layer.bias is not None and old.bias is not None and not old.weight.requires_grad:
            # A bias that trains beside a frozen weight was chosen for it, as peft's may be.
            layer.bias.requires_grad_(old.bias.requires_grad)
    elif isinstance(layer, Experts):
        for projection in layer.matrix_prefixes(""):
            projection.record_float_type(old.down_proj.dtype)
        if layer.weights_on_input:
            name = name.rpartition(".")[0]
            old = model.get_submodule(name)
            layer = Llama4Moe(old, layer)
            originals.remember(layer, old)
    _swap(model, name, layer)


def put_back(model: Module, name: str, module: Module) -> None:
    """Puts a float module in the place of our layer `name`, with the hooks that the layer has."""
    # The tables themselves are shared, so that the handle of a hook can still remove it.
    for key, table in vars(model.get_submodule(name)).items():
        if key.startswith(("_forward_", "_backward_")) or key == "_is_full_backward_hook":
            vars(module)[key] = table
    _swap(model, name, module)


def _swap(model: Module, name: str, layer: Module) -> None:
    old = model.get_submodule(name)
    if (hook := _device_hook(old)) is not None and _device_hook(layer) is None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    layer.train(old.training)
    model.set_submodule(name, layer)


def lift_device_hooks(parent: Module) -> None:
    """Moves the children's device hook to their parent, which may then bypass their `forward`.

    The children must all be on one device.
    """
    for child in parent.children():
        if (hook := _device_hook(child)) is not None:
            from accelerate.hooks import add_hook_to_module, remove_hook_from_module

            remove_hook_from_module(child)
            vars(child).pop("forward", None)
            if _device_hook(parent) is None:
                add_hook_to_module(parent, hook)


def _device_hook(module: Module) -> Any:
    return getattr(module, "_hf_hook", None)
