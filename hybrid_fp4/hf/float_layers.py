"""MLPs and experts in plain torch, for dequantized layers that replaced no module of a model."""

import torch
from torch.nn import functional

from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.hf.experts import DOWN, GATE_UP, UP, Layout


class FloatMLP(torch.nn.Module):
    """Computes what `GatedMLP` does. Its three layers are assigned after it is built."""

    gate_proj: torch.nn.Module
    up_proj: torch.nn.Module
    down_proj: torch.nn.Module

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        epilogue = Epilogue.of(True, self.activation)
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(epilogue.activate(gate) * epilogue.up_factor(up))


class FloatExperts(torch.nn.Module):
    """Computes what `Experts` does. Its parameters, which `layout` names, are assigned later."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        index = top_k_index.reshape(len(x), top_k_index.shape[-1])
        weights, down = top_k_weights.reshape(index.shape), self.get_parameter(DOWN)
        width = down.shape[2 if self.layout.transposed else 1]
        sums = x.new_zeros(len(x), width, dtype=torch.promote_types(x.dtype, torch.float32))
        for expert in range(len(down)):
            tokens, picks = (index == expert).nonzero(as_tuple=True)
            weight = weights[tokens, picks, None]
            if self.layout.weights_on_input:
                result = self._run(expert, (x[tokens] * weight).to(x.dtype))
            else:
                result = self._run(expert, x[tokens]) * weight
            sums.index_add_(0, tokens, result.to(sums.dtype))
        return sums.to(x.dtype).view(*hidden_states.shape[:-1], width)

    def _run(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        epilogue = Epilogue.of(self.layout.gated, self.layout.activation)
        if not self.layout.gated:
            return self._project(DOWN, expert, epilogue.activate(self._project(UP, expert, x)))
        gate, up = self.layout.split(GATE_UP, self._project(GATE_UP, expert, x), 1).values()
        return self._project(DOWN, expert, epilogue.activate(gate) * epilogue.up_factor(up))

    def _project(self, name: str, expert: int, x: torch.Tensor) -> torch.Tensor:
        weight = self.get_parameter(name)[expert]
        bias = self.get_parameter(f"{name}_bias")[expert] if self.layout.has_bias else None
        return functional.linear(x, weight.T if self.layout.transposed else weight, bias)
