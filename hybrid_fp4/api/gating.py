"""The gate of an MLP whose gate and up projections ran apart, as they do under adapters."""

from typing import Any

import torch

from hybrid_fp4.api.derivatives import refuse_second_derivative
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core import private
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.reference import backward as reference
from hybrid_fp4.dispatch import backward


def gated(
    activation: Activation, gate: torch.Tensor, up: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Computes in fp32, and rounds once to `dtype`."""
    is_training = (gate.requires_grad or up.requires_grad) and torch.is_grad_enabled()
    if is_training and not is_traced(gate, up):
        are_alike = gate.shape == up.shape and gate.device == up.device
        if are_alike and gate.dtype is up.dtype is dtype and dtype in FLOAT_NAMES:
            return _apply_gate(gate, up, Epilogue.of(True, activation, FLOAT_NAMES[dtype]))
    epilogue = Epilogue.of(True, activation)
    return (epilogue.activate(gate.float()) * epilogue.up_factor(up.float())).to(dtype)


class _Gate(torch.autograd.Function):
    """Keeps its two inputs as they are, where autograd would keep three tensors in fp32."""

    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, epilogue: Epilogue) -> torch.Tensor:
        ctx.epilogue = epilogue
        ctx.save_for_backward(gate, up)
        return backward.apply_gate(epilogue, (gate, up), "auto")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        refuse_second_derivative()
        if is_traced(gradient):  # No kernel can read a wrapper, or be seen by a tracer.
            return *reference.gate_gradients(ctx.epilogue, ctx.saved_tensors, gradient), None
        return *backward.gate_gradients(ctx.epilogue, ctx.saved_tensors, gradient, "auto"), None


_apply_gate = private.eager_apply(_Gate)
