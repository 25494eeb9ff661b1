"""NVFP4 activations that pass a gradient on to the tensor that they were rounded from."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class TrackedNVFP4Tensor(NVFP4Tensor):
    """As the `a` of a GEMM, it gives its gradient to `source`, as if nothing had been rounded."""

    source: torch.Tensor

    @property
    def requires_grad(self) -> bool:
        return True

    def to(self, device: torch.device | str | int) -> NVFP4Tensor:
        moved = NVFP4Tensor.to(self, device)
        return TrackedNVFP4Tensor(
            moved.data, moved.scales, moved.global_scale, self.source.to(device)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a plain `NVFP4Tensor`, so that files name only the public class."""
        return NVFP4Tensor, tensors_of(self)


def needs_gradient(tensor: torch.Tensor) -> bool:
    """`requires_grad`, which under `torch.vmap` only the tensor inside the wrapper shows."""
    if tensor.requires_grad or is_dynamo_compiling():
        return tensor.requires_grad
    inner = torch.func.debug_unwrap(tensor, recurse=False)
    while inner is not tensor and not inner.requires_grad:
        tensor, inner = inner, torch.func.debug_unwrap(inner, recurse=False)
    return inner.requires_grad


def track(rounded: NVFP4Tensor, x: torch.Tensor) -> NVFP4Tensor:
    """Links `rounded` to `x`, if `x` needs a gradient."""
    if not torch.is_grad_enabled() or not needs_gradient(x):
        return rounded
    source = x if is_traced(x) else _WithoutValues.apply(x)
    return TrackedNVFP4Tensor(rounded.data, rounded.scales, rounded.global_scale, source)


class _WithoutValues(torch.autograd.Function):
    """Stands for a tensor in the graph, and lets its memory go."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return x.new_empty_strided(x.shape, (0,) * x.ndim)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient
