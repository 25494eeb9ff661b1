"""Turns a layer's input into the operand of a GEMM, and the GEMM's result into the layer's."""

import math

import torch

from hybrid_fp4.api.quantize import quantize_input
from hybrid_fp4.api.validate import check_rows
from hybrid_fp4.core import private
from hybrid_fp4.core.errors import require_device, require_tensor
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn.projection import FLOATS, Projection


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off for the device of `x`."""
    # torch raises if it is asked about autocast on the meta device.
    if private.any_autocast_is_enabled() and not x.is_meta:
        kind = "cuda" if x.is_cuda else x.device.type
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return None


def as_autocast_asks(x: torch.Tensor) -> torch.Tensor:
    """Casts a layer's input to autocast's type, if autocast is on for its device."""
    dtype = autocast_dtype(x)
    return x if dtype is None or dtype is x.dtype else x.to(dtype)


def operand(x: torch.Tensor, mode: str, *projections: Projection) -> NVFP4Tensor | torch.Tensor:
    """Returns the `a` of a GEMM for `x` [..., K], which `projections` will multiply.

    In W4A4 it is [rows, K]. Without an input scale each row gets a dynamic scale, so that no row
    affects another.
    """
    if mode == "16bit":
        return x.bfloat16() if x.dtype is torch.float32 else x
    if type(x) is torch.nn.Parameter:  # `quantize` would take it for a frozen weight.
        x = x.view_as(x)
    scales = [projection.scales_in_use() for projection in projections]
    return quantize_input(as_rows(x), [own for own in scales if own is not None])


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)


def like_input(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Gives a result the leading dimensions of `x`."""
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def check_input(name: str, x: torch.Tensor, weight: NVFP4Tensor) -> int:
    """Raises if `x` does not fit the weight, and returns its number of rows."""
    require_tensor(name, x, FLOATS)
    # `weight.shape` would take longer than all of these checks.
    data = weight.data
    shape, packed = list(x.shape), data.shape
    n, k = packed[-2], packed[-1] * 2
    if not shape or shape[-1] != k:
        raise ValueError(f"{name} must be [..., {k}], got {shape}")
    require_device(name, x.device, "the weights", data.device)
    rows = math.prod(shape[:-1])
    check_rows(rows, n, k)
    return rows
