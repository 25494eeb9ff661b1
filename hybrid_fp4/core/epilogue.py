"""What a GEMM does with its accumulators, and the definition of each activation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch.nn import functional

from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.formats import FP32_MAX

FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
}
"""The activations that a user names. Each back end's epilogue has a case for each."""

ACTIVATIONS = tuple(FUNCTIONS)


@dataclass(frozen=True)
class ClampedSwiGLU:
    """The gate of GPT-OSS, to pass as the `activation` of a dual GEMM.

    With `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`, the result is
    `g * sigmoid(alpha * g) * (u + beta)`.

    Args:
        limit: Where the gate and the up value are clamped. It must be above zero.
        alpha: The factor inside the sigmoid. GPT-OSS uses 1.702.
        beta: What is added to the up value. GPT-OSS uses 1.

    Returns:
        An immutable value that `dual_gemm`, `grouped_dual_gemm` and the gated layers accept.

    Example:
        >>> gate, up = (fp4.quantize(torch.randn(128, 64)) for _ in range(2))
        >>> swiglu = fp4.ClampedSwiGLU(limit=7.0, alpha=1.702, beta=1.0)
        >>> fp4.dual_gemm(torch.randn(8, 64).bfloat16(), gate, up, activation=swiglu).shape
        torch.Size([8, 128])
    """

    limit: float
    alpha: float = 1.0
    beta: float = 0.0

    def __post_init__(self) -> None:
        for name in ("limit", "alpha", "beta"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a number, got {describe(value)}")
            if not abs(float(value)) <= FP32_MAX:
                raise ValueError(f"{name} must be finite in fp32, got {value}")
            object.__setattr__(self, name, float(value))
        if self.limit <= 0:
            raise ValueError(f"limit must be above zero, got {self.limit}")


Activation = str | ClampedSwiGLU
"""The type of the public `activation` argument."""


class Epilogue(NamedTuple):
    """The steps from an accumulator to an output element.

    Each accumulator becomes `fma(acc * a_scale, b_scale, bias)`. Then comes the activation, or the
    gate of two such values, and then one rounding to `out_format`.
    """

    gated: bool = False
    """Whether `b` and `b2` give a gate and an up value for each output."""
    activation: str = "identity"
    """One of `ACTIVATIONS`, or "identity", or in a gated epilogue "clamped_swiglu"."""
    parameters: tuple[float, ...] = ()
    """For "clamped_swiglu": limit, alpha and beta."""
    out_format: str = "bf16"

    @classmethod
    def of(cls, gated: bool, activation: Activation | None, out_format: str = "bf16") -> "Epilogue":
        """The epilogue for a public `activation` argument, which must have been validated."""
        if isinstance(activation, ClampedSwiGLU):
            parameters = activation.limit, activation.alpha, activation.beta
            return cls(gated, "clamped_swiglu", parameters, out_format)
        return cls(gated, activation or "identity", (), out_format)

    @property
    def argument(self) -> Activation | None:
        """The `activation` argument that asks for this epilogue."""
        if self.activation == "clamped_swiglu":
            return ClampedSwiGLU(*self.parameters)
        return None if self.activation == "identity" else self.activation

    def activate(self, x: torch.Tensor) -> torch.Tensor:
        """The result of a plain GEMM, or the first factor of a gated one."""
        if self.activation == "clamped_swiglu":
            limit, alpha, _ = self.parameters
            x = x.clamp(max=limit)
            return x * torch.sigmoid(alpha * x)
        return x if self.activation == "identity" else FUNCTIONS[self.activation](x)

    def up_factor(self, up: torch.Tensor) -> torch.Tensor:
        """The second factor of a gated GEMM."""
        if self.activation == "clamped_swiglu":
            limit, _, beta = self.parameters
            return up.clamp(-limit, limit) + beta
        return up
