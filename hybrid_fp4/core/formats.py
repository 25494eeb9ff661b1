"""Number formats: e2m1 codes, packed two to a byte with the even k in the low nibble."""

from itertools import pairwise

import torch

BLOCK = 16
"""Values along K that share one e4m3 scale."""

NVFP4_BYTES = 1 / 2 + 1 / BLOCK
"""The bytes that one value takes, with its share of the block scale."""

E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_SMALLEST = 2.0**-9
E4M3_NAN_BYTE = 0x7F
FP32_MAX = torch.finfo(torch.float32).max

FLOAT_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
FLOAT_NAMES = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
FLOAT_CODES = {name: code for code, name in enumerate(FLOAT_DTYPES)}
"""The number by which a kernel argument names each float type."""


def unpack_e2m1(packed: torch.Tensor) -> torch.Tensor:
    """uint8 [..., K/2] -> float32 [..., K]."""
    codes = torch.stack((packed & 0xF, packed >> 4), dim=-1).flatten(-2)
    # These bits are the e4m3 encoding of the value times 2^-6, zeros and subnormals included.
    widened = (codes & 8) << 4 | (codes & 7) << 2
    return widened.view(torch.float8_e4m3fn).float().mul_(64)


def round_to_e2m1(magnitude: torch.Tensor, negative: torch.Tensor) -> torch.Tensor:
    """Round [..., K] to the nearest code, ties to even, saturating; NaN becomes zero."""
    codes = negative.to(torch.uint8) << 3
    for lower_code, (lower, upper) in enumerate(pairwise(E2M1_MAGNITUDES)):
        midpoint = (lower + upper) / 2
        codes += magnitude >= midpoint if lower_code % 2 else magnitude > midpoint
    return codes[..., 0::2] | codes[..., 1::2] << 4
