"""Hooks that record the inputs of each weight: their mean squares and their largest magnitude."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from hybrid_fp4.convert import padding
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.hf import experts
from hybrid_fp4.hf.experts import DOWN, GATE, UP
from hybrid_fp4.nn import Experts, Linear
from hybrid_fp4.nn.experts import PROJECTIONS

# The mean over all experts is mixed into each expert's with the weight of this many tokens. That
# steadies the estimate for an expert that few tokens reach.
_PRIOR_TOKENS = 16
# An expert that no token has picked is tried on this many of a call's largest tokens.
_TRIAL_TOKENS = 16

MaskOfLayer = Callable[[], torch.Tensor | None]


class InputRecord:
    """Sums over the inputs of a matrix, or of each matrix of a stack.

    They lie on the CPU, since the weights may be on the meta device between calls.
    """

    def __init__(self, weight_shape: torch.Size) -> None:
        self._shape = *weight_shape[:-2], weight_shape[-1]
        count = weight_shape[:-2].numel()
        self._squares = torch.zeros(count, weight_shape[-1], dtype=torch.float32, device="cpu")
        self._tokens = self._squares.new_zeros(count, 1)
        self._amax, self._trial_amax = self._squares.new_zeros(2, count)

    def add(self, matrix: int, rows: torch.Tensor) -> None:
        self._squares[matrix] += rows.float().square().sum(0).cpu()
        self._tokens[matrix] += len(rows)
        self._amax[matrix] = self._amax[matrix].maximum(_amax(rows))

    def add_trial(self, matrix: int, rows: torch.Tensor) -> None:
        """Takes inputs that the matrix might have had. They count only if it never gets any."""
        largest = _amax(rows).nan_to_num(nan=0, posinf=0)
        self._trial_amax[matrix] = self._trial_amax[matrix].maximum(largest)

    def is_reached(self, matrix: int) -> bool:
        return bool(self._tokens[matrix])

    def mean_square(self) -> torch.Tensor:
        """Returns zeros if no token came, which `quantize` takes as equal importance."""
        prior = self._squares.sum(0) / self._tokens.sum().clamp(min=1)
        mean = (self._squares + _PRIOR_TOKENS * prior) / (self._tokens + _PRIOR_TOKENS)
        return mean.view(self._shape)

    def amax(self) -> torch.Tensor | None:
        """Returns the largest magnitude in the inputs of any matrix, or None if no token came."""
        is_reached = self._tokens[:, 0] > 0
        return self._amax.where(is_reached, self._trial_amax).amax() if is_reached.any() else None


def _amax(rows: torch.Tensor) -> torch.Tensor:
    largest = torch.linalg.vector_norm(rows, torch.inf) if rows.numel() else rows.new_zeros(())
    return largest.float().cpu()


class _Mlps(NamedTuple):
    """What experts compute before `down_proj`, whether they hold floats or NVFP4."""

    weights: Mapping[str, torch.Tensor]
    biases: Mapping[str, torch.Tensor]
    epilogue: Epilogue

    def hidden(self, expert: int, rows: torch.Tensor) -> torch.Tensor:
        outputs = {}
        for name, stack in self.weights.items():
            bias = self.biases[name][expert].to(rows) if name in self.biases else None
            outputs[name] = torch.nn.functional.linear(rows, stack[expert], bias).float()
        if GATE not in outputs:
            return self.epilogue.activate(outputs[UP])
        return self.epilogue.activate(outputs[GATE]) * self.epilogue.up_factor(outputs[UP])


def _mlps_of(module: Any, dtype: torch.dtype) -> _Mlps:
    if layout := experts.layout_of(module):
        stacks = {name: stack for name, stack in layout.stacks_of(module).items() if name != DOWN}
        return _Mlps(stacks, layout.biases_of(module), Epilogue.of(layout.gated, layout.activation))
    names = [name for name in (GATE, UP) if getattr(module, name) is not None]
    biases = {name: getattr(module, f"{name}_bias") for name in names}
    return _Mlps(
        {name: getattr(module, name).weight.dequantize(dtype) for name in names},
        {name: bias for name, bias in biases.items() if bias is not None},
        Epilogue.of(GATE in names, module.activation),
    )


def records_for(module: Any) -> dict[str, InputRecord]:
    """Returns an empty record for each weight of a float layer or an NVFP4 one."""
    weights: Mapping[str, Any]
    if isinstance(module, Experts):
        parts = {name: getattr(module, name) for name in PROJECTIONS}
        weights = {name: part.weight for name, part in parts.items() if part is not None}
    elif isinstance(module, Linear):
        weights = {"weight": module.weight}
    else:
        weights = experts.weights_of(module)
    return {name: InputRecord(weight.shape) for name, weight in weights.items()}


def record(
    records: dict[str, InputRecord], mask: MaskOfLayer, module: Any, args: Any, kwargs: Any
) -> None:
    """A forward pre-hook, once it has been given the layer's records and mask."""
    x, *others = list(args) + list(kwargs.values())
    if DOWN in records:
        _record_experts(records, mask(), module, x, others)
    else:
        records["weight"].add(0, x.reshape(-1, x.shape[-1])[padding.real_rows(x, mask())])


def _record_experts(
    records: dict[str, InputRecord],
    mask: torch.Tensor | None,
    module: Any,
    x: torch.Tensor,
    routing: list[torch.Tensor],
) -> None:
    """No hook can see the input of `down_proj`, so it is computed again here."""
    mlps = _mlps_of(module, x.dtype)
    x, count = x.reshape(-1, x.shape[-1]).to(mlps.weights[UP]), len(mlps.weights[UP])
    is_real = padding.real_rows(x if routing else x.chunk(count)[0], mask)
    sizes = x.norm(dim=1) * (is_real if routing else is_real.repeat(count))
    largest = x[sizes.topk(min(_TRIAL_TOKENS, int(sizes.count_nonzero()))).indices]
    for expert in range(count):
        if routing:
            rows = _picked_rows(module, expert, x, routing, is_real)
        else:  # Llama 4 gives each expert every token, with zeros for those that did not pick it.
            rows = x.chunk(count)[expert]
            rows = rows[rows.any(1) & is_real]
        for name in mlps.weights:
            records[name].add(expert, rows)
        records[DOWN].add(expert, mlps.hidden(expert, rows))
        if not records[DOWN].is_reached(expert):
            records[DOWN].add_trial(expert, mlps.hidden(expert, largest))


def _picked_rows(
    module: Any, expert: int, x: torch.Tensor, routing: list[torch.Tensor], is_real: torch.Tensor
) -> torch.Tensor:
    index = next(tensor for tensor in routing if not tensor.is_floating_point())
    picks = (index.reshape(len(x), -1) == expert).to(x.device)
    is_picked = picks.any(1) & is_real
    if not (isinstance(module, Experts) and module.weights_on_input):
        return x[is_picked]
    weights = next(tensor for tensor in routing if tensor.is_floating_point())
    return x[is_picked] * (weights.reshape(picks.shape).to(x) * picks).sum(1, True)[is_picked]
