"""Makes `backward` raise, where it would otherwise drop an input's gradient silently."""

from typing import Any

import torch


def refuse_backward(result: torch.Tensor, *inputs: object) -> torch.Tensor:
    if torch.is_grad_enabled():
        for value in inputs:
            if getattr(value, "requires_grad", False):
                return _NoBackward.apply(result, value)
    return result


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, tracked: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> None:
        raise RuntimeError("hybrid_fp4's products are for inference, and have no backward")
