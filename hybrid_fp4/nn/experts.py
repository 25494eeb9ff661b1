"""`Experts`: the MLPs of a mixture-of-experts layer."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from hybrid_fp4.api import autograd, custom_ops, moe, validate
from hybrid_fp4.api.call import MoeCall, Options
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.epilogue import Activation
from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor, own_copy
from hybrid_fp4.nn.attributes import with_current_names
from hybrid_fp4.nn.inputs import as_autocast_asks, as_rows, check_input, like_input
from hybrid_fp4.nn.projection import FLOATS, Projection, as_parameter, check_mlp
from hybrid_fp4.nn.state_dict.modelopt import PARTS
from hybrid_fp4.nn.state_dict.save_load import StateDictLayer

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
BIASES = tuple(f"{name}_bias" for name in PROJECTIONS)
_SETTINGS = ("activation", "activations", "weights_on_input", "allow_fp8")


class Experts(StateDictLayer):
    """The experts of an MoE layer, run as grouped GEMMs with no host synchronization.

    In W4A4, each of the two GEMMs quantizes its input with the largest input scale of any expert.
    If there is none, or the scales are too far apart, each row gets a dynamic scale.

    Args:
        gate_proj: An `NVFP4Tensor` [E, I, H]. With None, an expert has no gate, and computes
            `down_proj(activation(up_proj(x)))`.
        up_proj: An `NVFP4Tensor` [E, I, H].
        down_proj: An `NVFP4Tensor` [E, H, I].
        activation: As in `dual_gemm`, or with no gate as in `gemm`.
        biases: For gate, up and down, each None or [E, N].
        input_scales: For gate, up and down, each None, a number or [E].
        activations: "16bit" for W4A16, or "fp4" for W4A4.
        weights_on_input: Whether the router's weight multiplies an expert's input, as in Llama 4,
            and not its output.
        allow_fp8: As in `gemm`.

    Example:
        >>> sizes = (8, 96, 64), (8, 96, 64), (8, 64, 96)
        >>> fp4.nn.Experts(*(fp4.quantize(torch.randn(size)) for size in sizes))
        Experts(experts=8, hidden=64, intermediate=96, activation='silu', activations='16bit')
    """

    _assignable = (*PROJECTIONS, *BIASES, *_SETTINGS)
    _fixed = ("num_experts",)

    gate_proj_bias: torch.Tensor | None
    up_proj_bias: torch.Tensor | None
    down_proj_bias: torch.Tensor | None
    _mix_dtype: torch.dtype | None = None
    """The type of the experts' outputs and of their sum, where it is not the input's."""

    def __init__(
        self,
        gate_proj: NVFP4Tensor | None,
        up_proj: NVFP4Tensor,
        down_proj: NVFP4Tensor,
        *,
        activation: Activation = "silu",
        biases: Sequence[torch.Tensor | None] = (None, None, None),
        input_scales: Sequence[GlobalScale] = (None, None, None),
        activations: str = "16bit",
        weights_on_input: bool = False,
        allow_fp8: bool = False,
    ) -> None:
        weights = gate_proj, up_proj, down_proj
        _check_parts(weights, biases, input_scales)
        super().__init__()
        self.gate_proj = None if gate_proj is None else Projection(gate_proj, input_scales[0])
        self.up_proj, self.down_proj = map(Projection, (up_proj, down_proj), input_scales[1:])
        self.num_experts = count = up_proj.shape[0]
        for name, bias in zip(BIASES, biases, strict=True):
            per_expert = None if bias is None else bias.expand(count, -1)
            self.register_parameter(name, as_parameter(per_expert))
        self.activation = activation
        self.weights_on_input = weights_on_input
        self.allow_fp8 = allow_fp8
        self.activations = activations

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A layer from an earlier release lacks the attributes that came later."""
        super().__setstate__(with_current_names(state, weights_on_input=False, allow_fp8=False))
        for name in BIASES:
            if not hasattr(self, name):
                self.register_parameter(name, None)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Compute, for each token, the weighted sum of the experts that it picks.

        Args:
            hidden_states: [..., H], as in `Linear.forward`.
            top_k_index: The picks [..., k], in int32 or int64. One outside [0, E) adds nothing.
            top_k_weights: The router's weight for each pick, [..., k].

        Returns:
            [..., H], in the type of `hidden_states`, or under autocast in autocast's type.

        Example:
            >>> moe = fp4.nn.Experts(*(fp4.quantize(torch.randn(8, 64, 64)) for _ in range(3)))
            >>> weights, index = torch.randn(5, 8).softmax(-1).topk(2)
            >>> moe(torch.randn(5, 64), index, weights).shape
            torch.Size([5, 64])
        """
        # To look these up as attributes would take a microsecond.
        projections: Any = self._modules
        up = projections["up_proj"].current_weight()
        down = projections["down_proj"].current_weight()
        _check_routing(hidden_states, top_k_index, top_k_weights, up, down)
        hidden_states = as_autocast_asks(hidden_states)
        result = self._mix(as_rows(hidden_states), as_rows(top_k_index), as_rows(top_k_weights))
        return like_input(result, hidden_states)

    def _mix(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        call = self.as_call(x, index, weights)
        result = custom_ops.experts(call) if is_traced(*call[1:-2]) else moe.experts(call)
        return autograd.track_experts(result, call)

    def as_call(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> MoeCall:
        """Packs two-dimensional inputs and the layer's tensors into the record that runs."""
        projections: Any = self._modules
        gate, up, down = self.gate_proj, projections["up_proj"], projections["down_proj"]
        if gate is None:
            b, b2 = up.current_weight(), None
            bias, bias2 = self.up_proj_bias, None
        else:
            b, b2 = gate.current_weight(), up.current_weight()
            bias, bias2 = self.gate_proj_bias, self.up_proj_bias
        quantizes = self.activations == "fp4"
        return MoeCall(
            Options(self.activation, self._mix_dtype or x.dtype, self.allow_fp8),
            x,
            index,
            weights,
            b,
            b2,
            down.current_weight(),
            bias,
            bias2,
            self.down_proj_bias,
            gate.scales_in_use() if quantizes and gate is not None else None,
            up.scales_in_use() if quantizes else None,
            down.scales_in_use() if quantizes else None,
            quantizes,
            self.weights_on_input,
        )

    def matrix_prefixes(self, prefix: str) -> dict[Projection, list[str]]:
        return {
            projection: [f"{prefix}{index}.{name}." for index in self._expert_numbers()]
            for name in PROJECTIONS
            if (projection := getattr(self, name)) is not None
        }

    def _expert_numbers(self) -> range:
        return range(self.num_experts)

    def _assign(self, name: str, value: Any) -> None:
        if name in PROJECTIONS:
            self._check_replacement(name, value)
        elif name == "activation":
            validate.check_activation(value, gated=self.gate_proj is not None)
        elif name in BIASES and value is not None:
            if (projection := getattr(self, name.removesuffix("_bias"))) is None:
                raise ValueError(f"{name} must be None, since gate_proj is None")
            if isinstance(value, torch.nn.Parameter) and value.ndim == 1:
                # One bias for all experts is repeated, since a state holds one for each.
                validate.check_bias(value, projection.weight, name)
                repeated = own_copy(value.expand(self.num_experts, -1))
                value = torch.nn.Parameter(repeated, value.requires_grad)
        super()._assign(name, value)

    def _check_replacement(self, name: str, value: Any) -> None:
        """Refuses an adapter: only a projection's buffers are read, so it would have no effect."""
        if hasattr(self, name):
            old, new = (
                projection.codes.shape if isinstance(projection, Projection) else projection
                for projection in (getattr(self, name), value)
            )
            if old != new:
                raise AttributeError(
                    f"{name} of {self._title()} can only be replaced by that of a layer of the "
                    f"same sizes, got {describe(value)}"
                )

    def _fqn_modifiers(self) -> dict[str, str]:
        """A hook of torch's `get_model_state_dict`, which looks up each part of a key.

        An expert's number is no attribute of the layer, so this sends the lookup to `_by_number`.
        """
        return dict.fromkeys(map(str, self._expert_numbers()), "_by_number")

    @property
    def _by_number(self) -> SimpleNamespace:
        matrices = SimpleNamespace(**dict.fromkeys(PARTS))
        expert = SimpleNamespace(**dict.fromkeys(PROJECTIONS, matrices))
        return SimpleNamespace(**dict.fromkeys(self._fqn_modifiers(), expert))

    def __repr__(self) -> str:
        experts, intermediate, hidden = self.up_proj.weight.shape
        options = {
            "gated=False": self.gate_proj is None,
            "bias=True": any(getattr(self, name) is not None for name in BIASES),
            "weights_on_input=True": self.weights_on_input,
            "allow_fp8=True": self.allow_fp8,
        }
        unusual = "".join(f", {option}" for option, holds in options.items() if holds)
        return (
            f"{type(self).__name__}({experts=}, {hidden=}, {intermediate=}, "
            f"activation={self.activation!r}, activations={self.activations!r}{unusual})"
        )


def _check_parts(
    weights: Sequence[Any], biases: Sequence[Any], input_scales: Sequence[GlobalScale]
) -> None:
    for name, values in (("biases", biases), ("input_scales", input_scales)):
        if not isinstance(values, Sequence) or len(values) != len(PROJECTIONS):
            given = repr(values) if isinstance(values, Sequence) else describe(values)
            raise ValueError(f"{name} must be (gate, up, down), got {given}")
        if weights[0] is None and values[0] is not None:
            raise ValueError(f"{name}[0] must be None, since gate_proj is None")
    for index, (name, weight) in enumerate(zip(PROJECTIONS, weights, strict=True)):
        if index == 0 and weight is None:
            continue
        validate.require_nvfp4(name, weight)
        validate.check_rank(name, weight, ("E", "N", "K"))
        validate.check_operand(name, weight.shape)
        if not weight.shape[0]:
            raise ValueError(f"{name} must hold an expert, got {list(weight.shape)}")
        validate.check_group_count(weight.shape[0])
        if biases[index] is not None:
            validate.check_bias(biases[index], weight, f"biases[{index}]")
    check_mlp(*weights)


def _check_routing(
    hidden_states: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    up: NVFP4Tensor,
    down: NVFP4Tensor,
) -> None:
    tokens = check_input("hidden_states", hidden_states, up)
    require_tensor("top_k_index", index, (torch.int64, torch.int32))
    require_tensor("top_k_weights", weights, FLOATS)
    if not index.ndim or index.shape[:-1] != hidden_states.shape[:-1]:
        raise ValueError(
            f"top_k_index must be [..., k] for hidden_states of {list(hidden_states.shape)}, "
            f"got {list(index.shape)}"
        )
    if weights.shape != index.shape:
        raise ValueError(
            f"top_k_weights must be {list(index.shape)}, like top_k_index, "
            f"got {list(weights.shape)}"
        )
    require_device("top_k_index", index.device, "the weights", up.device)
    require_device("top_k_weights", weights.device, "the weights", up.device)
    # Each pick gets a row of all three widths, and each token a row of the result.
    picks, width = index.numel(), down.data.shape[1]
    validate.check_rows(picks, up.data.shape[1], hidden_states.shape[-1])
    validate.check_rows(picks, width, 0)
    validate.check_rows(tokens, width, 0)
