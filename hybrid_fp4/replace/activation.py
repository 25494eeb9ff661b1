"""Recognizes an activation function by its values."""

from collections.abc import Callable, Iterable

import torch

from hybrid_fp4.core.epilogue import ACTIVATIONS, Activation, Epilogue


def matching_activation(
    gated: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    candidates: Iterable[Activation] = ACTIVATIONS,
) -> Activation | None:
    """Returns the first candidate that computes `gated(gate, up)`, tried from -11,000 to 11,000."""
    gate = torch.linspace(-10, 10, 256, dtype=torch.float64, device="cpu").sinh().unsqueeze(0)
    up = gate.roll(37)
    try:
        result = gated(gate.clone(), up.clone())
        for candidate in candidates:
            epilogue = Epilogue.of(True, candidate)
            if result.allclose(epilogue.activate(gate) * epilogue.up_factor(up), 1e-6, 1e-6):
                return candidate
    except RuntimeError:  # `gated` has weights of its own, or needs inputs of another shape.
        pass
    return None
