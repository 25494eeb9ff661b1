"""`GatedMLP`."""

from typing import Any

import torch

from hybrid_fp4.api import validate
from hybrid_fp4.api.gemm import dual_gemm
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.errors import require_bool
from hybrid_fp4.core.private import has_hooks
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.inputs import as_autocast_asks, check_input, like_input, operand
from hybrid_fp4.nn.linear import Linear
from hybrid_fp4.nn.projection import check_mlp
from hybrid_fp4.nn.state import load_whole


class GatedMLP(GuardedModule):
    """`down_proj(activation(gate_proj(x)) * up_proj(x))`, whose first half is one `dual_gemm`.

    Gate and up keep their own global scales and biases. They read one operand: if it is quantized,
    then with the larger of their input scales. While either has a hook, or another module has taken
    its place, they are called one by one. `allow_fp8=True` turns that on in all three layers.
    """

    _assignable = ("activation", "allow_fp8")

    load_state_dict = load_whole

    def __init__(
        self,
        gate_proj: Linear,
        up_proj: Linear,
        down_proj: Linear,
        *,
        activation: Activation = "silu",
        allow_fp8: bool = False,
    ) -> None:
        layers = {"gate_proj": gate_proj, "up_proj": up_proj, "down_proj": down_proj}
        for name, layer in layers.items():
            if not isinstance(layer, Linear):
                raise TypeError(f"{name} must be a hybrid_fp4.nn.Linear, got {type(layer)}")
        check_mlp(gate_proj.weight, up_proj.weight, down_proj.weight)
        if obstacle := obstacle_to_fusing(gate_proj, up_proj):
            raise ValueError(obstacle)
        validate.check_activation(activation, gated=True)
        require_bool("allow_fp8", allow_fp8)
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj
        self.activation = activation
        if allow_fp8:
            self.allow_fp8 = True

    @property
    def allow_fp8(self) -> bool:
        return all(layer.allow_fp8 for layer in self.modules() if isinstance(layer, Linear))

    @allow_fp8.setter
    def allow_fp8(self, allowed: bool) -> None:
        for layer in self.modules():
            if isinstance(layer, Linear):
                layer.allow_fp8 = allowed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Looking these up as attributes would take a microsecond and a half.
        layers: Any = self._modules
        gate, up, down = layers["gate_proj"], layers["up_proj"], layers["down_proj"]
        if not (_is_plain(gate) and _is_plain(up)) or gate.activations != up.activations:
            epilogue = Epilogue.of(True, self.activation)
            hidden = epilogue.activate(gate(x).float()) * epilogue.up_factor(up(x).float())
            return down(hidden.to(as_autocast_asks(x).dtype))
        weight = gate.current_weight()
        rows = check_input("x", x, weight)
        if isinstance(down, Linear):  # An adapter may have taken its place.
            validate.check_rows(rows, down.out_features, down.in_features)
        x = as_autocast_asks(x)
        a = operand(x, gate.activations, gate, up)
        hidden = dual_gemm(
            a,
            weight,
            up.current_weight(),
            bias=(gate.bias, up.bias),
            activation=self.activation,
            out_dtype=x.dtype,
            allow_fp8=gate.allow_fp8 and up.allow_fp8,
        )
        return down(like_input(hidden, x) if isinstance(a, NVFP4Tensor) else hidden)

    def _assign(self, name: str, value: Any) -> None:
        if name == "activation":
            validate.check_activation(value, gated=True)
        else:
            require_bool(name, value)
        super()._assign(name, value)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether the dual product does all that a call of the layer would."""
    return type(layer).forward is Linear.forward and not has_hooks(layer)


def obstacle_to_fusing(gate_proj: Linear, up_proj: Linear) -> str | None:
    if gate_proj.activations != up_proj.activations:
        return (
            f"up_proj must take {gate_proj.activations} activations, like gate_proj, "
            f"got {up_proj.activations}"
        )
    return None
