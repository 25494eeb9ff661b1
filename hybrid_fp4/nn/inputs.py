"""From a layer's input to the operand of a product, and from its result back."""

import math

import torch

from hybrid_fp4.api.autograd import refuse_backward
from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.api.validate import check_rows
from hybrid_fp4.core import private
from hybrid_fp4.core.errors import require_device, require_tensor
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn.projection import FLOATS, Projection


def as_autocast_asks(x: torch.Tensor) -> torch.Tensor:
    """A layer's input in the type of its result, which under autocast is autocast's."""
    # torch raises if it is asked about autocast on the meta device.
    if private.any_autocast_is_enabled() and not x.is_meta:
        kind = x.device.type
        if torch.is_autocast_enabled(kind):
            return x.to(torch.get_autocast_dtype(kind))
    return x


def operand(x: torch.Tensor, mode: str, *readers: Projection) -> NVFP4Tensor | torch.Tensor:
    """The `a` of a product, for `x` [..., K]. If it is quantized, its rows are joined.

    With no input scale, each row gets its own, so no row affects another.
    """
    if mode == "16bit":
        return x.bfloat16() if x.dtype is torch.float32 else x
    scale = shared_input_scale(*readers)
    return quantize(as_rows(x), scale, per_row=scale is None)


def shared_input_scale(*readers: Projection) -> torch.Tensor | None:
    """The largest, which clips nothing that any of their matrices was calibrated for."""
    largest = None
    for reader in readers:
        if (scale := reader.scale_in_use()) is not None:
            largest = scale if largest is None else torch.maximum(largest, scale)
    return largest


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x if x.ndim == 2 else x.unsqueeze(0).flatten(0, -2)


def like_input(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Gives a result the leading dimensions of `x`, and its place in autograd's graph."""
    y = refuse_backward(y, x)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def check_input(name: str, x: torch.Tensor, weight: NVFP4Tensor) -> int:
    """Returns the rows of `x`."""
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
