"""Marks by which we see what vLLM's loader has not filled, since it does not say so itself."""

import torch

from hybrid_fp4.checkpoint.mxfp4 import NAN_BYTE
from hybrid_fp4.nn.state_dict.modelopt import CODES

# Any byte may hold two weights. So the mark is a block of 16 codes, drawn at random: the chance
# that a model of 10^12 weights has that block is about 10^-8.
_MISSING_CODES = 0x5D8A_E31C_97F0_46B2


def marked(part: str, tensor: torch.Tensor) -> torch.Tensor:
    """Marks all of `tensor` as missing, in place. Scales and biases become NaN."""
    if part == CODES:
        tensor.view(torch.int64).fill_(_MISSING_CODES)
        return tensor
    return tensor.fill_(NAN_BYTE if tensor.dtype == torch.uint8 else torch.nan)


def require_codes(codes: torch.Tensor, name: str) -> None:
    if (codes.view(torch.int64) == _MISSING_CODES).any():
        raise ValueError(f"the checkpoint lacks {name}, or a part of it")
