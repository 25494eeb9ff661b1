"""Finds the modules that compute exactly a gated MLP, and replaces them with `GatedMLP`.

A list of class names would miss new models, and accept look-alikes that clamp or scale. So a
module's `forward` is traced.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from hybrid_fp4.nn import GatedMLP, Linear
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.replace import install
from hybrid_fp4.replace.activation import matching_activation

Module = torch.nn.Module


def fuse_mlps(model: Module) -> None:
    """Replaces each gated MLP whose three layers are NVFP4 already."""
    for name, module in list(model.named_modules(remove_duplicate=False))[1:]:
        if not isinstance(module, GatedMLP) and (fused := _as_gated_mlp(module)):
            install.replace(model, name, fused)
            install.lift_device_hooks(fused)


def _as_gated_mlp(module: Any) -> GatedMLP | None:
    layers: list[Any] = [getattr(module, name, None) for name in PROJECTIONS]
    if not all(isinstance(layer, Linear) for layer in layers):
        return None
    if layers[0].activations != layers[1].activations:
        return None
    stored = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if {name.partition(".")[0] for name in stored} - set(PROJECTIONS):
        return None
    is_on_one_device = len({layer.weight.device for layer in layers}) == 1
    if not is_on_one_device or any(map(install.has_hooks, module.modules())):
        return None
    function = _activation_function(module)
    activation = function and matching_activation(lambda gate, up: function(gate) * up)
    return GatedMLP(*layers, activation=activation) if activation else None


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, module: Module, name: str) -> bool:
        return True


def _activation_function(module: Module) -> Callable[..., torch.Tensor] | None:
    """Returns `f` if all that `module` does is `down_proj(f(gate_proj(x)) * up_proj(x))`."""
    try:
        nodes: list[Any] = list(_ShallowTracer().trace(module).nodes)
    except Exception:  # A module that cannot be traced is no plain MLP.
        return None
    calls = {node.target: node for node in nodes if node.op == "call_module"}
    # The nodes are the input, three layers, the activation, the multiplication and the output.
    if len(nodes) != 7 or any(name not in calls or calls[name].kwargs for name in PROJECTIONS):
        return None
    gate, up, down = (calls[name] for name in PROJECTIONS)
    (product,) = down.args
    if not gate.args == up.args == (nodes[0],) or nodes[-1].args != (down,):
        return None
    if product.target not in (operator.mul, torch.mul) or up not in product.args:
        return None
    activated = product.args[product.args[0] is up]
    if getattr(activated, "args", None) != (gate,) or activated.op == "call_method":
        return None
    function = activated.target
    if activated.op == "call_module":
        function = module.get_submodule(function)
    return lambda x: function(x.clone(), **activated.kwargs)
