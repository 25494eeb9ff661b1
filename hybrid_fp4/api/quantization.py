"""`quantize`."""

import torch

from hybrid_fp4.api import traced
from hybrid_fp4.api.arguments import check_operand
from hybrid_fp4.api.tracing import is_traced
from hybrid_fp4.core import mse_quantizer
from hybrid_fp4.core.errors import describe, require_bool, require_tensor
from hybrid_fp4.core.formats import BLOCK, FLOAT_NAMES
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor, as_global_scale
from hybrid_fp4.core.wrappers import gathered, has_values
from hybrid_fp4.dispatch import passes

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
    """Round a float [rows, K] or [L, rows, K] tensor to NVFP4, as ModelOpt does.

    Unless it is given, each matrix gets the global scale that fits its largest finite value.
    With `per_row`, each row gets its own, and is quantized as if it stood alone.
    A block that holds a NaN or an infinity gets a NaN scale. So does every block under a negative
    global scale that the host cannot read without waiting for the GPU.

    `method="mse"` gives each block the scale with the least squared error, and is meant for
    weights. `importance`, [K] or [L, K], then weights the error of each column.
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
        raise ValueError("global_scale must be None with per_row=True, which fits one to each row")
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
        x = gathered(x.detach())
        for other in () if is_eager else (scale, importance):
            if other is not None:
                # Results are allocated like `x`, so it must be batched or fake if another is.
                x = x * other.new_ones((), dtype=x.dtype)
        return mse_quantizer.quantize(x, scale, per_row, importance)
    run = passes.quantize if is_eager else traced.quantize
    return run(x.detach() if x.requires_grad else x, scale, per_row)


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
