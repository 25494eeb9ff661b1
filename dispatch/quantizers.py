"""Chooses between the two quantizers, which give the same bits."""

import importlib.util

import torch

from hybrid_fp4.core import quantizer as reference
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.operands import dense
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch.plan import resolve_backend

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None) -> NVFP4Tensor:
    on_gpu = target_of(x.device).capability >= 80 and x.dtype in FLOAT_NAMES and x.numel() > 0
    if not on_gpu or not _HAS_TRITON or resolve_backend("auto") == "reference":
        return reference.quantize(x, global_scale)
    from hybrid_fp4.triton_kernels import quantizer

    with torch.cuda.device(x.device):
        return quantizer.quantize(dense(x), global_scale)
