"""Compares a result with float64, element by element.

An element may be off by one rounding to its type, plus what fp32 sums can lose. That loss is in
proportion to the sum of the products' magnitudes, and grows as the root of K because tensor cores
truncate. FP8 tensor cores keep ten bits fewer. Their results are compared with a GEMM of the
rounded operands.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.reference import gemm as reference
from hybrid_fp4.core.tensor import NVFP4Tensor

_FP32_STEP = 2.0**-23
_FP8_SUM_STEP = 2.0**-13
_STEEPEST_GELU = 1.13  # SiLU's steepest slope is 1.10.
_ACTIVATION_STEPS = 8


class Expected(NamedTuple):
    """The float64 result of one group, and the error allowed before the output's rounding."""

    values: torch.Tensor
    slack: torch.Tensor


def expect(epilogue: Epilogue, group: Operands, in_fp8: bool = False) -> Expected:
    values = _compute(epilogue, group, in_fp8)
    slack = _sum_slack(group, in_fp8)
    if epilogue.activation == "identity" and not epilogue.gated:
        return Expected(values, slack)
    size, slack = _through_activation(epilogue, _compute(Epilogue(), group, in_fp8), slack)
    if epilogue.gated:
        assert group.b2 is not None
        of_up = group._replace(b=group.b2, bias=group.bias2)
        up, up_slack = _compute(Epilogue(), of_up, in_fp8), _sum_slack(of_up, in_fp8)
        factor = epilogue.up_factor(up)
        # A clamp never enlarges an error. But `limit` and `beta` are themselves rounded to fp32.
        up_slack += (factor != up) * (up.abs() + factor.abs()) * _FP32_STEP
        slack = slack * (factor.abs() + up_slack) + size * up_slack
    return Expected(values, slack)


def _compute(epilogue: Epilogue, group: Operands, in_fp8: bool = False) -> torch.Tensor:
    out = torch.empty_like(group.out, dtype=torch.float64)
    group = group._replace(out=out, b2=group.b2 if epilogue.gated else None)
    reference.compute(epilogue, [group], in_fp8)
    return out


def _sum_slack(group: Operands, in_fp8: bool) -> torch.Tensor:
    """The error that the sums may cause in `a @ b.T + bias`."""
    a = _magnitudes(group.a) if isinstance(group.a, NVFP4Tensor) else group.a.abs()
    bias = None if group.bias is None else group.bias.abs()
    total = _compute(Epilogue(), group._replace(a=a, b=_magnitudes(group.b), bias=bias))
    root = math.sqrt(group.b.shape[-1])
    return total * (_FP8_SUM_STEP * (4 + root / 16) if in_fp8 else _FP32_STEP * (8 + root / 4))


def _through_activation(
    epilogue: Epilogue, x: torch.Tensor, slack: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Bounds on the activated value's magnitude, and on its error.

    Where an activation is steeper than GELU, it is assumed to be monotonic. Its error is then
    largest at one end of the input's interval.
    """
    y = epilogue.activate(x)
    at_ends = torch.maximum(*((epilogue.activate(end) - y).abs() for end in (x - slack, x + slack)))
    size = torch.maximum(x.abs(), y.abs())
    rounding = size * (_ACTIVATION_STEPS * _FP32_STEP)
    return size, torch.maximum(slack * _STEEPEST_GELU, at_ends) + rounding


def first_mismatch(outs: Sequence[torch.Tensor], expected: Sequence[Expected]) -> str | None:
    """Describes the first wrong element, if any. Values that are not finite all count as equal."""
    for index, (out, (values, slack)) in enumerate(zip(outs, expected, strict=True)):
        limits = torch.finfo(out.dtype)
        allowed = slack + (values.abs() + slack).clamp(min=limits.tiny) * (limits.eps / 2)
        close = ((out - values).abs() <= allowed) | (out == values.to(out.dtype))
        wrong = ~torch.where(values.isfinite(), close, ~out.isfinite())
        if wrong.any():
            place = tuple(wrong.nonzero()[0].tolist())
            return (
                f"{int(wrong.sum())} of {wrong.numel()} elements of output {index} are wrong; "
                f"at {list(place)}, {out[place].item():.8g} should be {values[place].item():.8g}"
            )
    return None


def relative_error(outs: Sequence[torch.Tensor], expected: Sequence[Expected]) -> float:
    """The norm of the error over that of the result. `outs` may group the elements in any way."""
    wanted = torch.cat([group.values.flatten() for group in expected])
    return float((torch.cat([out.flatten() for out in outs]) - wanted).norm() / wanted.norm())


def _magnitudes(tensor: NVFP4Tensor) -> NVFP4Tensor:
    scales = (tensor.scales.view(torch.uint8) & 0x7F).view(torch.float8_e4m3fn)
    return NVFP4Tensor(tensor.data & 0x77, scales, tensor.global_scale.abs())
