"""Which of a model's modules compute exactly what one of our layers does.

Class names would miss new models, and pass look-alikes that clamp or scale. So modules are judged
by what they do.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, Epilogue
from hybrid_fp4.models import placement
from hybrid_fp4.nn import Experts, GatedMLP, Linear
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.nn.mlp import obstacle_to_fusing

Module = torch.nn.Module


def is_layer(module: Module) -> bool:
    """Whatever may multiply by an unquantized matrix of its own, so a report misses nothing."""
    has_matrix = any(weight.ndim > 1 for weight in module.parameters(recurse=False))
    return has_matrix and not isinstance(module, (torch.nn.Embedding, Experts))


def fuse_mlps(model: Module) -> None:
    """Replaces each gated MLP whose three layers are ours already."""
    for name, module in list(model.named_modules(remove_duplicate=False))[1:]:
        if not isinstance(module, GatedMLP) and (fused := _as_gated_mlp(module)):
            placement.replace(model, name, fused)
            placement.lift_device_hooks(fused)


def _as_gated_mlp(module: Any) -> GatedMLP | None:
    layers: list[Any] = [getattr(module, name, None) for name in PROJECTIONS]
    if not all(isinstance(layer, Linear) for layer in layers) or obstacle_to_fusing(*layers[:2]):
        return None
    stored = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if {name.partition(".")[0] for name in stored} - set(PROJECTIONS):
        return None
    is_on_one_device = len({layer.weight.device for layer in layers}) == 1
    if not is_on_one_device or any(map(placement.has_hooks, module.modules())):
        return None
    function = _activation_function(module)
    activation = function and matching_activation(lambda gate, up: function(gate) * up)
    return GatedMLP(*layers, activation=activation) if activation else None


class _ShallowTracer(fx.Tracer):
    def is_leaf_module(self, module: Module, name: str) -> bool:
        return True


def _activation_function(module: Module) -> Callable[..., torch.Tensor] | None:
    """`f`, if all that `module` does is `down_proj(f(gate_proj(x)) * up_proj(x))`."""
    try:
        nodes: list[Any] = list(_ShallowTracer().trace(module).nodes)
    except Exception:  # Whatever cannot be traced does more than that.
        return None
    calls = {node.target: node for node in nodes if node.op == "call_module"}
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


def matching_activation(
    gated: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    candidates: Iterable[Activation] = ACTIVATIONS,
) -> Activation | None:
    """The first that gives `gated(gate, up)`, for values from -11,000 to 11,000."""
    gate = torch.linspace(-10, 10, 256, dtype=torch.float64, device="cpu").sinh().unsqueeze(0)
    up = gate.roll(37)
    try:
        result = gated(gate.clone(), up.clone())
        for candidate in candidates:
            epilogue = Epilogue.of(True, candidate)
            if result.allclose(epilogue.activate(gate) * epilogue.up_factor(up), 1e-6, 1e-6):
                return candidate
    except RuntimeError:  # It needs weights of its own, or another shape.
        pass
    return None
