"""transformers' modules of experts: how each lays out its weights, and the layer that matches."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, ClampedSwiGLU
from hybrid_fp4.core.formats import FP32_MAX
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor
from hybrid_fp4.models.recognition import matching_activation
from hybrid_fp4.nn import Experts
from hybrid_fp4.nn.experts import PROJECTIONS
from hybrid_fp4.nn.stored import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE, PARTS

GATE, UP, DOWN = PROJECTIONS
GATE_UP = "gate_up_proj"


class Form(NamedTuple):
    activation: Activation
    gated: bool = True
    transposed: bool = False
    """Whether a weight is [E, K, N]."""
    interleaved: bool = False
    """Whether gate and up take turns along N. If not, gate comes first."""
    has_bias: bool = False
    weights_on_input: bool = False

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """The module's two weights, and the projections that each holds."""
        return ({GATE_UP: (GATE, UP)} if self.gated else {UP: (UP,)}) | {DOWN: (DOWN,)}

    @property
    def is_usually_fused(self) -> bool:
        """ModelOpt keeps Llama 4's and GPT-OSS's fused, with one global scale for a whole stack."""
        return self.weights_on_input or self.has_bias

    def split(self, parameter: str, tensor: torch.Tensor, dim: int) -> dict[str, torch.Tensor]:
        """Views by projection, of a tensor whose `dim` runs along the N of that parameter."""
        if parameter != GATE_UP:
            return {parameter: tensor}
        sizes, pair = ((-1, 2), dim + 1) if self.interleaved else ((2, -1), dim)
        return dict(zip((GATE, UP), tensor.unflatten(dim, sizes).unbind(pair), strict=True))

    def join(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `split` along dimension 1."""
        return torch.stack(list(tensors), 2 if self.interleaved else 1).flatten(1, 2)

    def stack_of(self, module: torch.nn.Module, parameter: str) -> torch.Tensor:
        """A view of shape [E, N, K]."""
        weight = getattr(module, parameter).detach()
        return weight.mT if self.transposed else weight

    def stacks_of(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Views of shape [E, N, K], by projection."""
        parts = (self.split(name, self.stack_of(module, name), 1) for name in self.parameters)
        return {name: stack for part in parts for name, stack in part.items()}

    def biases_of(self, module: torch.nn.Module) -> dict[str, torch.Tensor]:
        names = self.parameters if self.has_bias else ()
        parts = (self.split(name, getattr(module, f"{name}_bias").detach(), 1) for name in names)
        return {name: bias for part in parts for name, bias in part.items()}


def holds_experts(module: torch.nn.Module) -> bool:
    return hasattr(module, DOWN) and any(one.ndim == 3 for one in module.parameters(recurse=False))


def form_of(module: Any) -> Form | None:
    """None unless the module holds experts that `Experts` can stand in for."""
    if not holds_experts(module):
        return None
    # Llama 4's experts predate the flags by which transformers describes the others.
    if type(module).__name__ == "Llama4TextExperts":
        activation = matching_activation(lambda gate, up: module.act_fn(gate) * up)
        return Form(activation, transposed=True, weights_on_input=True) if activation else None
    flags = {name for name, value in vars(module).items() if name.startswith("has_") and value}
    if not hasattr(module, "is_transposed") or flags - {"has_gate", "has_bias"}:
        return None
    interleaved = not module.is_concatenated
    form = Form("silu", module.has_gate, module.is_transposed, interleaved, module.has_bias)
    suffixes = ("", "_bias") if form.has_bias else ("",)
    if set(module.state_dict()) != {name + end for name in form.parameters for end in suffixes}:
        return None
    if form.gated:
        activation = matching_activation(
            lambda gate, up: module._apply_gate(form.join((gate, up))), _gates_to_try(module)
        )
    else:
        activation = matching_activation(lambda gate, up: module.act_fn(gate) * up)
    return form._replace(activation=activation) if activation else None


def weights_of(module: Any) -> dict[str, torch.Tensor]:
    """Views with K last, of a linear layer's weight or of each projection of known experts."""
    form = form_of(module)
    return form.stacks_of(module) if form else {"weight": module.weight.detach()}


def _gates_to_try(module: torch.nn.Module) -> list[Activation]:
    """Models name a clamp's constants as they like, so every number of the module is tried."""
    numbers = {one for one in vars(module).values() if type(one) in (int, float)} | {1.0}
    numbers = {one for one in numbers if 0 < one < FP32_MAX}
    trials = itertools.product(numbers, numbers, (0.0, 1.0))
    return [*ACTIVATIONS, *itertools.starmap(ClampedSwiGLU, trials)]


def build(
    module: torch.nn.Module,
    form: Form,
    weights: Mapping[str, NVFP4Tensor],
    input_scales: Mapping[str, GlobalScale],
    *,
    is_fused: bool,
    **options: Any,
) -> Experts:
    """`is_fused` says that a checkpoint is to hold whole stacks, and not experts one by one."""
    device = weights[UP].device
    biases = {name: bias.to(device) for name, bias in form.biases_of(module).items()}
    layer: Any = Experts(
        weights.get(GATE),
        weights[UP],
        weights[DOWN],
        activation=form.activation,
        biases=[biases.get(name) for name in PROJECTIONS],
        input_scales=[input_scales.get(name) for name in PROJECTIONS],
        weights_on_input=form.weights_on_input,
        **options,
    )
    layer.fused_form = form if is_fused else None
    layer.source_form = form
    return layer


def fuse_state(state: dict[str, torch.Tensor], name: str, module: Any) -> None:
    """Rewrites a layer's NVFP4 entries as ModelOpt stores Llama 4's and GPT-OSS's, if it is such.

    The layer itself may be of floats, since the state can be another model's.
    """
    if f"{name}.0.{DOWN}.{GLOBAL_SCALE}" not in state:
        return
    if isinstance(module, Experts):
        is_fused = getattr(module, "fused_form", None) is not None
        form = getattr(module, "fused_form" if is_fused else "source_form", None)
    else:
        form = form_of(module)
        is_fused = form is not None and form.is_usually_fused
    if form is None:
        return
    count = next(i for i in itertools.count() if f"{name}.{i}.{DOWN}.{CODES}" not in state)
    keys = {
        (parameter, part): [[f"{name}.{i}.{own}.{part}" for i in range(count)] for own in parts]
        for parameter, parts in form.parameters.items()
        for part in PARTS
    }
    scales = [rows for (_, part), rows in keys.items() if part in (GLOBAL_SCALE, INPUT_SCALE)]
    # Experts whose scales do not fit the fused form are saved one by one, which also loads.
    if is_fused and all(_can_share(state, rows) for rows in scales):
        for (parameter, part), rows in keys.items():
            if rows[0][0] in state:
                tensors = [[state.pop(key) for key in row] for row in rows]
                suffix = "" if part == CODES else f"_{part}"
                state[f"{name}.{parameter}{suffix}"] = _fused(tensors, part, form)
    for parameter, projections in form.parameters.items():
        bias_keys = [f"{name}.{projection}_bias" for projection in projections]
        if form.has_bias and all(key in state for key in bias_keys):
            state[f"{name}.{parameter}_bias"] = form.join([state.pop(key) for key in bias_keys])


def _can_share(state: Mapping[str, torch.Tensor], keys: list[list[str]]) -> bool:
    """Whether each expert has one such scale for all these projections, or none has any."""
    scales = [[state.get(key) for key in row] for row in keys]
    if all(scale is None for row in scales for scale in row):
        return True
    if any(scale is None or scale.numel() != 1 for row in scales for scale in row):
        return False
    return len({tuple(float(state[key]) for key in row) for row in keys}) == 1


def _fused(tensors: list[list[torch.Tensor]], part: str, form: Form) -> torch.Tensor:
    """`tensors` holds one part, by projection and then by expert."""
    if part in (CODES, BLOCK_SCALES):
        stacks = [torch.stack([matrix.view(torch.uint8) for matrix in row]) for row in tensors]
        return form.join(stacks).mT.contiguous().view(tensors[0][0].dtype)
    scales = torch.stack([scale.reshape(()) for scale in tensors[0]])
    return scales[0].clone() if len(scales.unique()) == 1 else scales
