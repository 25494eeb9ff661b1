"""What `allow_fp8` rounds the operands to. `csrc/dequantize/fp8.cuh` does the same on the GPU.

Each row is divided by a power of two, rounded to e4m3, and multiplied by that power again. The
power follows from the row's own values. So the result does not depend on the other rows, or on
whether a factor of two sits in the block scales or in the global scale.
"""

import torch

from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import from_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor, dequantize_rows, global_scale_of

MAX_K = 32768
"""FP8 tensor cores keep only 14 bits of a running sum, so their error grows with K."""


def obstacle(problem: Problem) -> str | None:
    """Why a kernel that rounds to FP8 may not run the problem, or None."""
    if not problem.allow_fp8:
        return "it rounds to FP8, and allow_fp8 is off"
    if max(k for _, _, k in problem.shapes) > MAX_K:
        return f"FP8 sums would lose too much with K above {MAX_K}"
    return None


def rounded_tokens(a: NVFP4Tensor | torch.Tensor, rows: slice) -> torch.Tensor:
    """The tokens after rounding to FP8, as float64.

    For the rounding, each token is scaled so that its largest magnitude lies in [128, 256).
    """
    values = (dequantize_rows(a, rows) if isinstance(a, NVFP4Tensor) else a[rows]).double()
    amax = values.abs().amax(-1, keepdim=True)
    # e4m3 has no infinity, so `amax - amax` makes a token that holds one NaN throughout. Its whole
    # row of results would not be finite anyway.
    values = _rounded(values, (_exponent(amax) - 7).clamp(min=-126)) + (amax - amax)
    return values * global_scale_of(a, rows) if isinstance(a, NVFP4Tensor) else values


def rounded_weights(b: NVFP4Tensor, rows: slice) -> torch.Tensor:
    """The weight rows after rounding to FP8, as float64.

    For the rounding, each row is scaled so that its largest block scale lies in [32, 64). No value
    then exceeds 448, the largest in e4m3.
    """
    n, k = b.shape
    largest = from_blocked(b.scales, n, k // BLOCK)[rows].double().abs().amax(-1, keepdim=True)
    exponent = _exponent(largest).clamp(-9, 8) - 5
    return _rounded(dequantize_rows(b, rows).double(), exponent) * global_scale_of(b, rows)


def _exponent(magnitudes: torch.Tensor) -> torch.Tensor:
    return magnitudes.frexp().exponent - 1


def _rounded(values: torch.Tensor, exponent: torch.Tensor) -> torch.Tensor:
    scale = torch.exp2(exponent.double())
    return (values / scale).float().to(torch.float8_e4m3fn).double() * scale
