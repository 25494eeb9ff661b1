"""Holds a result against float64, element by element.

An element may be off by one rounding to its type, plus what fp32 sums can lose. That loss is in
proportion to the sum of the products' magnitudes, and grows as the root of K because tensor cores
truncate.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core import reference
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.tensor import NVFP4Tensor

_FP32_STEP = 2.0**-23
_STEEPEST_GATE = 1.13
_GATE_STEPS = 8


class Expected(NamedTuple):
    """The float64 result of one group, and the error allowed before the output's rounding."""

    values: torch.Tensor
    slack: torch.Tensor


def expect(activation: str | None, group: Operands) -> Expected:
    def compute(gate: str | None, operands: Operands) -> torch.Tensor:
        out = torch.empty_like(group.out, dtype=torch.float64)
        reference.compute(gate, [operands._replace(out=out)])
        return out

    def sum_slack(b: NVFP4Tensor) -> torch.Tensor:
        a = _magnitudes(group.a) if isinstance(group.a, NVFP4Tensor) else group.a.abs()
        bias = None if group.bias is None else group.bias.abs()
        total = compute(None, group._replace(a=a, b=_magnitudes(b), b2=None, bias=bias))
        return total * (_FP32_STEP * (8 + math.sqrt(b.shape[-1]) / 4))

    values, slack = compute(activation, group), sum_slack(group.b)
    if group.b2 is not None:
        gate, up = (compute(None, group._replace(b=b, b2=None)).abs() for b in (group.b, group.b2))
        up_slack = sum_slack(group.b2)
        gate_slack = slack * _STEEPEST_GATE + gate * (_GATE_STEPS * _FP32_STEP)
        slack = gate_slack * (up + up_slack) + gate * up_slack
    return Expected(values, slack)


def first_mismatch(outs: Sequence[torch.Tensor], expected: Sequence[Expected]) -> str | None:
    """A description of the first wrong element, or None. A wanted NaN admits any non-finite."""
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
    """The norm of the error over the norm of the result, however `outs` cuts up the elements."""
    wanted = torch.cat([one.values.flatten() for one in expected])
    return float((torch.cat([out.flatten() for out in outs]) - wanted).norm() / wanted.norm())


def _magnitudes(tensor: NVFP4Tensor) -> NVFP4Tensor:
    scales = (tensor.scales.view(torch.uint8) & 0x7F).view(torch.float8_e4m3fn)
    return NVFP4Tensor(tensor.data & 0x77, scales, tensor.global_scale.abs())
