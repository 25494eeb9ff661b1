"""transformers' modules of experts: how they lay out their weights, and how ours replace them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, ClampedSwiGLU
from hybrid_fp4.core.formats import FP32_MAX
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor
from hybrid_fp4.hf import private
from hybrid_fp4.nn import Experts
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE, PARTS
from hybrid_fp4.replace.activation import matching_activation
from hybrid_fp4.replace.layers import weight_matrix

GATE, UP, DOWN = PROJECTIONS
GATE_UP = "gate_up_proj"


class Layout(NamedTuple):
    """What a module of experts computes, and how it stores its weights."""

    activation: Activation
    gated: bool = True
    transposed: bool = False
    """Whether a weight is [E, K, N]."""
    interleaved: bool = False
    """Whether gate and up alternate along N. If not, all of gate comes first."""
    has_bias: bool = False
    weights_on_input: bool = False

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """The module's two weights, and the projections that each holds."""
        return ({GATE_UP: (GATE, UP)} if self.gated else {UP: (UP,)}) | {DOWN: (DOWN,)}

    @property
    def is_usually_fused(self) -> bool:
        """Whether ModelOpt saves whole stacks with one global scale, as for Llama 4 and GPT-OSS."""
        return self.weights_on_input or self.has_bias

    def split(self, parameter: str, tensor: torch.Tensor, dim: int) -> dict[str, torch.Tensor]:
        """Splits `tensor` into a view for each projection of `parameter`. `dim` runs along N."""
        if parameter != GATE_UP:
            return {parameter: tensor}
        sizes, pair = ((-1, 2), dim + 1) if self.interleaved else ((2, -1), dim)
        return dict(zip((GATE, UP), tensor.unflatten(dim, sizes).unbind(pair), strict=True))

    def join(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `split` along dimension 1."""
        return torch.stack(list(tensors), 2 if self.interleaved else 1).flatten(1, 2)

    def stack_of(self, module: torch.nn.Module, parameter: str) -> torch.Tensor:
        """Returns a view [E, N, K] of one parameter."""
        weight = getattr(module, parameter).detach()
        return weight.mT if self.transposed else weight

    def stacks_of(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Returns a view [E, N, K] of each projection."""
        parts = (self.split(name, self.stack_of(module, name), 1) for name in self.parameters)
        return {name: stack for part in parts for name, stack in part.items()}

    def biases_of(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        names = self.parameters if self.has_bias else ()
        parts = (self.split(name, getattr(module, f"{name}_bias").detach(), 1) for name in names)
        return {name: bias for part in parts for name, bias in part.items()}


def holds_experts(module: torch.nn.Module) -> bool:
    weights = module.parameters(recurse=False)
    return hasattr(module, DOWN) and any(weight.ndim == 3 for weight in weights)


def layout_of(module: Any) -> Layout | None:
    """Returns None unless the module holds experts that `Experts` can replace."""
    if not holds_experts(module):
        return None
    # Llama 4's experts predate the flags by which transformers describes the others.
    if type(module).__name__ == "Llama4TextExperts":
        activation = matching_activation(lambda gate, up: module.act_fn(gate) * up)
        return Layout(activation, transposed=True, weights_on_input=True) if activation else None
    flags = {name for name, value in vars(module).items() if name.startswith("has_") and value}
    if not hasattr(module, "is_transposed") or flags - {"has_gate", "has_bias"}:
        return None
    interleaved = not module.is_concatenated
    layout = Layout("silu", module.has_gate, module.is_transposed, interleaved, module.has_bias)
    suffixes = ("", "_bias") if layout.has_bias else ("",)
    if set(module.state_dict()) != {name + end for name in layout.parameters for end in suffixes}:
        return None
    if layout.gated:
        activation = matching_activation(
            lambda gate, up: private.apply_gate(module, layout.join((gate, up))),
            _gates_to_try(module),
        )
    else:
        activation = matching_activation(lambda gate, up: module.act_fn(gate) * up)
    return layout._replace(activation=activation) if activation else None


def weights_of(module: Any) -> dict[str, torch.Tensor]:
    """Returns views, with K last, of a linear layer's weight or of the experts' projections."""
    layout = layout_of(module)
    return layout.stacks_of(module) if layout else {"weight": weight_matrix(module)}


def _gates_to_try(module: torch.nn.Module) -> list[Activation]:
    """Models name a clamp's constants as they like, so every number on the module is tried."""
    numbers = {value for value in vars(module).values() if type(value) in (int, float)} | {1.0}
    numbers = {number for number in numbers if 0 < number < FP32_MAX}
    trials = itertools.product(numbers, numbers, (0.0, 1.0))
    return [*ACTIVATIONS, *itertools.starmap(ClampedSwiGLU, trials)]


def build(
    module: torch.nn.Module,
    layout: Layout,
    weights: Mapping[str, NVFP4Tensor],
    input_scales: Mapping[str, GlobalScale],
    *,
    is_fused: bool,
    **options: Any,
) -> Experts:
    """Builds the layer that replaces `module`. `is_fused` says to save it as whole stacks."""
    device = weights[UP].device
    biases = {name: bias.to(device) for name, bias in layout.biases_of(module).items()}
    layer: Any = Experts(
        weights.get(GATE),
        weights[UP],
        weights[DOWN],
        activation=layout.activation,
        biases=[biases.get(name) for name in PROJECTIONS],
        input_scales=[input_scales.get(name) for name in PROJECTIONS],
        weights_on_input=layout.weights_on_input,
        **options,
    )
    # `fuse_state` reads these two when the model is saved.
    layer.fused_layout = layout if is_fused else None
    layer.source_layout = layout
    return layer


def fuse_state(state: dict[str, torch.Tensor], name: str, module: Any) -> None:
    """Rewrites the state of NVFP4 experts as whole stacks, if ModelOpt saves them so.

    `module` may be unquantized, since `save_pretrained` can be given another model's state.
    """
    if f"{name}.0.{DOWN}.{GLOBAL_SCALE}" not in state:
        return
    if isinstance(module, Experts):
        is_fused = getattr(module, "fused_layout", None) is not None
        layout = getattr(module, "fused_layout" if is_fused else "source_layout", None)
    else:
        layout = layout_of(module)
        is_fused = layout is not None and layout.is_usually_fused
    if layout is None:
        return
    count = next(i for i in itertools.count() if f"{name}.{i}.{DOWN}.{CODES}" not in state)
    keys = {
        (parameter, part): [[f"{name}.{i}.{own}.{part}" for i in range(count)] for own in parts]
        for parameter, parts in layout.parameters.items()
        for part in PARTS
    }
    scales = [rows for (_, part), rows in keys.items() if part in (GLOBAL_SCALE, INPUT_SCALE)]
    # If the scales do not fit the fused form, each expert is saved on its own, which also loads.
    if is_fused and all(_can_share(state, rows) for rows in scales):
        for (parameter, part), rows in keys.items():
            if rows[0][0] in state:
                tensors = [[state.pop(key) for key in row] for row in rows]
                suffix = "" if part == CODES else f"_{part}"
                state[f"{name}.{parameter}{suffix}"] = _fused(tensors, part, layout)
    for parameter, projections in layout.parameters.items():
        bias_keys = [f"{name}.{projection}_bias" for projection in projections]
        if layout.has_bias and all(key in state for key in bias_keys):
            state[f"{name}.{parameter}_bias"] = layout.join([state.pop(key) for key in bias_keys])


def _can_share(state: Mapping[str, torch.Tensor], keys: list[list[str]]) -> bool:
    """Whether these projections agree on the scale for each expert, or all lack it."""
    scales = [[state.get(key) for key in row] for row in keys]
    if all(scale is None for row in scales for scale in row):
        return True
    if any(scale is None or scale.numel() != 1 for row in scales for scale in row):
        return False
    return len({tuple(float(state[key]) for key in row) for row in keys}) == 1


def _fused(tensors: list[list[torch.Tensor]], part: str, layout: Layout) -> torch.Tensor:
    """Joins one of `PARTS`. `tensors` is indexed by projection, and then by expert."""
    if part in (CODES, BLOCK_SCALES):
        stacks = [torch.stack([matrix.view(torch.uint8) for matrix in row]) for row in tensors]
        return layout.join(stacks).mT.contiguous().view(tensors[0][0].dtype)
    scales = torch.stack([scale.reshape(()) for scale in tensors[0]])
    return scales[0].clone() if len(scales.unique()) == 1 else scales
