"""The sums over ranks that the parts of a sharded layer need, in both passes."""

from typing import Any, Self

import torch
from torch import distributed

_LOST = "lost in pickling"


class Ranks:
    """Holds a process group, which cannot be copied or pickled."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, (None if self._group is None else _LOST,)

    def add_up(self, sums: torch.Tensor) -> None:
        """Adds in place, unseen by autograd: each rank's part has the gradient of the whole."""
        if isinstance(self._group, str):
            raise RuntimeError("this part of a layer lost its group in pickling: shard it again")
        distributed.all_reduce(sums.detach(), group=self._group)

    def sum_gradient(self, x: torch.Tensor) -> torch.Tensor:
        """Returns an input that all ranks share, such that its gradient is summed over them."""
        if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
            return _SumGradient.apply(x, self)
        return x


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        sums = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        ctx.ranks.add_up(sums)
        return sums.to(gradient.dtype), None
