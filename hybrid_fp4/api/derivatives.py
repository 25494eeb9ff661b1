"""Refuses the derivatives that NVFP4 GEMMs lack, which autograd would otherwise take for zero."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_NO_SECOND = "NVFP4 GEMMs have no second derivative"


def refuse_second_derivative() -> None:
    """For a `backward` whose launches autograd cannot see, and would take for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{_NO_SECOND}: leave out create_graph=True")


def as_last_derivatives(
    gradients: Sequence[torch.Tensor], *sources: torch.Tensor
) -> Sequence[torch.Tensor]:
    """The same for `torch.func`, which always builds the graph: only using it is an error.

    `sources` are the tensors that the gradients depend on.
    """
    if is_dynamo_compiling() or not torch.is_grad_enabled():
        return gradients
    return [_DeadEnd.apply(gradient, *sources) for gradient in gradients]


def refuse_tangent(tensor: torch.Tensor) -> None:
    """Raises if forward-mode differentiation follows `tensor`, under any stack of transforms."""
    # Outside forward mode, `unpack_dual` returns its argument. The test keeps an autograd function
    # away from `torch.func.functionalize`, which takes none.
    plain = torch.func.debug_unwrap(tensor)
    if forward_ad.unpack_dual(plain).primal is not plain:
        _DeadEnd.apply(tensor)


class _DeadEnd(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError(_NO_SECOND)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> NoReturn:
        raise RuntimeError("NVFP4 GEMMs have no forward-mode derivative: use a backward pass")
