"""Chooses between the two quantizers, which give the same bits."""

import torch

from hybrid_fp4.core import quantizer as reference
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.operands import dense
from hybrid_fp4.core.target import target_of
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.dispatch.runners import warn_once
from hybrid_fp4.ptx_kernels import quantizer


def quantize(x: torch.Tensor, global_scale: torch.Tensor | None) -> NVFP4Tensor:
    backend, device = resolve_backend("auto"), x.device
    on_gpu = target_of(device).capability >= 80 and x.dtype in FLOAT_NAMES and x.numel() > 0
    if not on_gpu or backend == "reference":
        return reference.quantize(x, global_scale)
    if device.index != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return quantize(x, global_scale)
    try:
        return quantizer.quantize(dense(x), global_scale)
    except UnsupportedError as error:
        if backend == "ptx":
            raise
        warn_once("ptx", str(error))
        return reference.quantize(x, global_scale)
