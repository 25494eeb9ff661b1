"""Which input scales a layer accepts, and which it can quantize with."""

import math

import torch

from hybrid_fp4.core.errors import describe
from hybrid_fp4.core.private import is_fake
from hybrid_fp4.core.tensor import GlobalScale, NVFP4Tensor, as_global_scale
from hybrid_fp4.core.wrappers import has_values

# Exporters write zero, or next to it, for a layer that calibration never reached. Such a scale
# would clip every input to nothing.
_LEAST_CALIBRATED = 2.0**-60
# Block scales keep their precision over a range of 2^15. An expert whose inputs are far smaller
# than another's would lose most of that to a shared scale. compressed-tensors causes this by
# writing 1 for an expert that calibration never reached.
_WIDEST_SHARED_RANGE = 64


def as_input_scale(value: GlobalScale, weight: NVFP4Tensor) -> torch.Tensor:
    """Checks a user's input scale, and returns it as an fp32 tensor beside the weight."""
    stack = weight.shape[:-2]
    if isinstance(value, torch.Tensor) and value.numel() not in (1, math.prod(stack)):
        per_expert = f" or {list(stack)}" if stack else ""
        raise ValueError(f"input_scale must be one number{per_expert}, got {describe(value)}")
    try:
        scale = as_global_scale(value, weight.shape, weight.device)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("global_scale", "input_scale")) from None
    if has_values(scale) and not (is_sound := scale.isfinite() & (scale >= 0)).all():
        raise ValueError(f"input_scale must be finite and not negative, got {scale[~is_sound][0]}")
    return scale


def is_calibrated(input_scale: torch.Tensor | None) -> bool:
    """Whether the largest of these scales can serve for all. If not, dynamic scales are used."""
    if input_scale is None or input_scale.is_meta or is_fake(input_scale):
        return False
    scales = input_scale.double()
    least = scales.where(scales >= _LEAST_CALIBRATED, math.inf).amin()
    largest = scales.amax()
    return bool((largest >= _LEAST_CALIBRATED) & (largest <= _WIDEST_SHARED_RANGE * least))
