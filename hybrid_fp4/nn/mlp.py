"""`GatedMLP`: three linear layers, of which the first two run as one GEMM."""

from typing import Any

import torch

from hybrid_fp4.api import eager, validate
from hybrid_fp4.api.call import Call, Options
from hybrid_fp4.api.gating import gated
from hybrid_fp4.api.gemm import dual_gemm, gemm
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.errors import require_bool
from hybrid_fp4.core.private import has_global_hooks, has_hooks
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn.attributes import GuardedModule
from hybrid_fp4.nn.inputs import as_autocast_asks, check_input, like_input, operand
from hybrid_fp4.nn.linear import Linear
from hybrid_fp4.nn.projection import check_mlp
from hybrid_fp4.nn.state_dict.save_load import load_atomically


class GatedMLP(GuardedModule):
    """A gated MLP whose gate, up projection and activation run as one `dual_gemm`.

    Gate and up keep their own global scales and biases. In W4A4 they read one quantized input, with
    the larger of their input scales. They are called separately while either has a hook, has been
    replaced by another kind of module, or has other `activations`.

    Args:
        gate_proj: A `hybrid_fp4.nn.Linear` from H to I features.
        up_proj: Another, of the same sizes and `activations`.
        down_proj: A third, which takes I features.
        activation: As in `dual_gemm`.
        allow_fp8: True turns `allow_fp8` on in all three layers.

    Example:
        >>> sizes = (96, 64), (96, 64), (64, 96)
        >>> layers = [fp4.nn.Linear(fp4.quantize(torch.randn(size))) for size in sizes]
        >>> mlp = fp4.nn.GatedMLP(*layers, activation="gelu")
    """

    _assignable = ("activation", "allow_fp8")

    load_state_dict = load_atomically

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
        if gate_proj.activations != up_proj.activations:
            raise ValueError(
                f"up_proj must take {gate_proj.activations} activations, like gate_proj, "
                f"got {up_proj.activations}"
            )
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
        """Compute `down_proj(activation(gate_proj(x)) * up_proj(x))`.

        Args:
            x: [..., H], as in `Linear.forward`.

        Returns:
            The result of `down_proj`, in the type of `x`, or under autocast in autocast's type.

        Example:
            >>> layers = [fp4.nn.Linear(fp4.quantize(torch.randn(64, 64))) for _ in range(3)]
            >>> fp4.nn.GatedMLP(*layers)(torch.randn(5, 64)).shape
            torch.Size([5, 64])
        """
        # Looking these up as attributes would take a microsecond and a half.
        layers: Any = self._modules
        gate, up, down = layers["gate_proj"], layers["up_proj"], layers["down_proj"]
        if not (_is_plain(gate) and _is_plain(up)) or gate.activations != up.activations:
            return down(gated(self.activation, gate(x), up(x), as_autocast_asks(x).dtype))
        weight = gate.current_weight()
        rows = check_input("x", x, weight)
        if isinstance(down, Linear):  # An adapter may have taken its place.
            validate.check_rows(rows, down.out_features, down.in_features)
        x = as_autocast_asks(x)
        if gate.sum_gradient is not None:
            x = gate.sum_gradient(x)
        # A layer learns from `current_weight` that a graph holds it, so that precedes its scales.
        up_weight, biases = up.current_weight(), (gate.bias, up.bias)
        a = operand(x, gate.activations, gate, up)
        allow_fp8 = gate.allow_fp8 and up.allow_fp8
        if isinstance(a, NVFP4Tensor) and _takes_nvfp4(down):
            down_weight, scale = down.current_weight(), down.scales_in_use()
            if scale is not None and _is_eager_inference(x, a, weight, up_weight, *biases, scale):
                options = Options(self.activation, x.dtype, allow_fp8)
                call = Call(options, a, weight, None, biases[0], None, up_weight, biases[1])
                a = eager.gemm_to_nvfp4(call, [scale])
                y = gemm(
                    a, down_weight, bias=down.bias, out_dtype=x.dtype, allow_fp8=down.allow_fp8
                )
                return like_input(y, x)
        hidden = dual_gemm(
            a,
            weight,
            up_weight,
            bias=biases,
            activation=self.activation,
            out_dtype=x.dtype,
            allow_fp8=allow_fp8,
        )
        return down(like_input(hidden, x) if isinstance(a, NVFP4Tensor) else hidden)

    def _assign(self, name: str, value: Any) -> None:
        if name == "activation":
            validate.check_activation(value, gated=True)
        super()._assign(name, value)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


def _is_plain(layer: torch.nn.Module) -> bool:
    """Whether `dual_gemm` does all that a call of the layer would."""
    return type(layer).forward is Linear.forward and not has_hooks(layer)


def _takes_nvfp4(down: Any) -> bool:
    """Whether a call of the layer would only quantize its input and run `gemm`."""
    is_w4a4 = type(down) is Linear and down.activations == "fp4"
    return is_w4a4 and not has_hooks(down) and not has_global_hooks()


def _is_eager_inference(*inputs: Any) -> bool:
    if is_traced(*inputs):
        return False
    tracked = (getattr(value, "requires_grad", False) for value in inputs)
    return not (torch.is_grad_enabled() and any(tracked))
