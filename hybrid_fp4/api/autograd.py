"""Makes `backward` raise, where it would otherwise drop an input's gradient silently."""

from typing import Any

import torch

from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core.tensor import NVFP4Tensor

NO_BACKWARD = "hybrid_fp4's GEMMs are for inference, and have no backward"


def refuse_backward(result: torch.Tensor, *inputs: object) -> torch.Tensor:
    if torch.is_grad_enabled():
        for value in inputs:
            # An `isinstance` that fails is slow, so the other common types are skipped first.
            if value is None or type(value) is NVFP4Tensor:
                continue
            if isinstance(value, torch.Tensor) and value.requires_grad:
                refusal = _TracedRefusal if is_traced(value) else _Refusal
                result = refusal.apply(result, value)
    return result


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, tracked: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError(NO_BACKWARD)


class _TracedRefusal(torch.autograd.Function):
    """A compiler traces `backward` even if nobody runs it, so the error waits inside an op."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, tracked: torch.Tensor) -> torch.Tensor:
        ctx.shape, ctx.dtype = tracked.shape, tracked.dtype
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return gradient, torch.ops.hybrid_fp4.refuse_gradient(gradient, ctx.shape, ctx.dtype)
