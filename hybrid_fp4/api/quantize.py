"""`quantize` and `concat`, which make `NVFP4Tensor`s."""

from collections.abc import Sequence

import torch

from hybrid_fp4.api import custom_ops, straight_through
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.api.validate import check_operand, require_nvfp4
from hybrid_fp4.core.errors import describe, require_bool, require_device, require_tensor
from hybrid_fp4.core.formats import BLOCK, FLOAT_NAMES
from hybrid_fp4.core.reference import mse_quantizer
from hybrid_fp4.core.reference.quantizer import largest_of
from hybrid_fp4.core.scale_layout import to_blocked
from hybrid_fp4.core.tensor import (
    GlobalScale,
    NVFP4Tensor,
    as_global_scale,
    broadcast_to_rows,
    rowmajor_scales,
)
from hybrid_fp4.core.wrappers import gathered, has_values
from hybrid_fp4.dispatch import helper_kernels

METHODS = ("amax", "mse")
_DTYPES = (*FLOAT_NAMES, torch.float64)


def quantize(
    x: torch.Tensor,
    global_scale: GlobalScale = None,
    *,
    per_row: bool = False,
    method: str = "amax",
    importance: torch.Tensor | None = None,
) -> NVFP4Tensor:
    """Round a float tensor to NVFP4. The default method gives ModelOpt's bits.

    A block that holds a NaN or an infinity gets a NaN scale. So does every block under a negative
    global scale on the GPU, which the host cannot check without waiting.

    As the `a` of a GEMM, the result passes its gradient straight through to `x`. A `Parameter` is
    taken for a weight, and gets none.

    Args:
        x: A matrix [rows, K] or a stack [L, rows, K], with K a multiple of 16.
        global_scale: A number or an fp32 tensor. By default each matrix gets a dynamic one, from
            its largest finite value.
        per_row: Gives each row its own dynamic global scale, as if it stood alone.
        method: "amax", or "mse" for the block scales with the least squared error. "mse" is
            slower, and meant for weights.
        importance: With "mse", a weight for each column's error: [K] or [L, K].

    Returns:
        An `NVFP4Tensor` of the shape of `x`, on its device.

    Example:
        >>> w = fp4.quantize(torch.full((2, 16), 3.0))
        >>> w.shape, w.data.shape
        (torch.Size([2, 16]), torch.Size([2, 8]))
    """
    require_tensor("x", x, _DTYPES)
    shape = x.shape
    if len(shape) not in (2, 3) or shape[-1] % BLOCK:
        raise ValueError(
            f"x must be [rows, K] or [L, rows, K] with K a multiple of 16, got {describe(x)}"
        )
    check_operand("x", shape)
    require_bool("per_row", per_row)
    check_method(method, "importance", importance)
    if per_row and global_scale is not None:
        raise ValueError(
            "global_scale must be None with per_row=True, which gives each row its own"
        )
    if isinstance(global_scale, (int, float)) and global_scale < 0:
        raise ValueError(f"global_scale must not be negative, got {global_scale}")
    is_eager = not is_traced(x, global_scale, importance)
    if isinstance(global_scale, torch.Tensor) and global_scale.is_cpu and has_values(global_scale):
        _check_signs(gathered(global_scale))
    scale = None if global_scale is None else as_global_scale(global_scale, shape, x.device)
    if method == "mse":
        if importance is not None:
            importance = gathered(importance)
            _check_importance(importance, x)
            importance = importance.detach().to(x.device)
        values = gathered(x.detach())
        for other in () if is_eager else (scale, importance):
            if other is not None:
                # Results are allocated like these, so they must be batched or fake if another is.
                values = values * other.new_ones((), dtype=x.dtype)
        rounded = mse_quantizer.quantize(values, scale, per_row, importance)
    elif is_eager and not x.requires_grad:
        return helper_kernels.quantize(x, scale, per_row)
    else:
        run = helper_kernels.quantize if is_eager else custom_ops.quantize
        rounded = run(x.detach(), scale, per_row)
    # A parameter is taken for a weight, which must not be kept alive by its quantized copy.
    return rounded if type(x) is torch.nn.Parameter else straight_through.track(rounded, x)


def quantize_input(x: torch.Tensor, input_scales: Sequence[torch.Tensor]) -> NVFP4Tensor:
    """Quantizes a layer's checked input with the largest input scale, or with none, by row."""
    if not input_scales or is_traced(x, *input_scales):
        return quantize(x, largest_of(input_scales), per_row=not input_scales)
    if not x.requires_grad:
        return helper_kernels.quantize_shared(x, input_scales)
    return straight_through.track(helper_kernels.quantize_shared(x.detach(), input_scales), x)


def concat(tensors: Sequence[NVFP4Tensor]) -> NVFP4Tensor:
    """Join the rows of several weights, so that they run as one GEMM.

    Args:
        tensors: Matrices with the same K, or stacks with the same length and K.

    Returns:
        An `NVFP4Tensor` in which each part keeps its bits and its global scale. So it has a global
        scale for each row.

    Example:
        >>> q, k = fp4.quantize(torch.randn(32, 64)), fp4.quantize(torch.randn(8, 64))
        >>> fp4.concat([q, k]).shape
        torch.Size([40, 64])
    """
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"tensors must be a list of NVFP4Tensors, got {describe(tensors)}")
    if not tensors:
        raise ValueError("tensors must not be empty")
    for index, part in enumerate(tensors):
        name = f"tensors[{index}]"
        require_nvfp4(name, part)
        *stack, _, k = tensors[0].shape
        if [*part.shape[:-2], part.shape[-1]] != [*stack, k]:
            raise ValueError(
                f"{name} must differ from tensors[0] only in its rows, "
                f"got {list(part.shape)} and {list(tensors[0].shape)}"
            )
        require_device(name, part.device, "tensors[0]", tensors[0].device)
    check_operand("the result", (*stack, sum(part.shape[-2] for part in tensors), k))
    scales = torch.cat([rowmajor_scales(part).view(torch.uint8) for part in tensors], -2)
    return NVFP4Tensor(
        torch.cat([part.data for part in tensors], -2),
        to_blocked(scales).view(torch.float8_e4m3fn),
        torch.cat([broadcast_to_rows(part.global_scale, part.shape) for part in tensors], -2),
    )


def check_method(method: str, name: str, hint: object) -> None:
    """`hint` is the argument, called `name`, that only "mse" has a use for."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, got {method!r}")
    if hint is not None and method != "mse":
        raise ValueError(f"{name} must be None unless method='mse', got {describe(hint)}")


def _check_importance(importance: torch.Tensor, x: torch.Tensor) -> None:
    require_tensor("importance", importance, _DTYPES)
    *stack, _, k = x.shape
    if list(importance.shape) not in ([k], [*stack, k]):
        per_matrix = f" or {[*stack, k]}" if stack else ""
        raise ValueError(f"importance must be {[k]}{per_matrix}, got {describe(importance)}")
    if has_values(importance) and not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError("importance must be finite and not negative")


def _check_signs(global_scale: torch.Tensor) -> None:
    if global_scale.is_floating_point() and (negative := global_scale.double() < 0).any():
        raise ValueError(f"global_scale must not be negative, got {global_scale[negative][0]}")
