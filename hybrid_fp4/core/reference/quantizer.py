"""The reference quantizer: ModelOpt's recipe, bit for bit, on any device.

Every divisor is a tensor. Given a Python number, torch multiplies by its reciprocal instead, which
rounds differently.
"""

from collections.abc import Sequence

import torch

from hybrid_fp4.core.formats import (
    BLOCK,
    E2M1_MAX,
    E4M3_MAX,
    E4M3_NAN_BYTE,
    E4M3_SMALLEST,
    round_to_e2m1,
)
from hybrid_fp4.core.scale_layout import to_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor, broadcast_to_rows, elementwise_slices, tensors_of


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool = False
) -> NVFP4Tensor:
    """Quantize a checked [rows, K] or [L, rows, K] tensor, a few rows at a time."""
    stack = x if x.dim() == 3 else x.unsqueeze(0)
    count, rows, k = stack.shape
    if global_scale is None:
        global_scale = global_scale_for(finite_amax(x, per_row))
    by_row = broadcast_to_rows(global_scale, stack.shape).unsqueeze(-1)
    data = x.new_empty((count, rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((count, rows, k // BLOCK), dtype=torch.uint8)
    for index in range(count if x.numel() else 0):
        for part in elementwise_slices(x):
            at = index, part
            data[at], scales[at] = _quantize_rows(stack[at], by_row[at])
    if x.dim() == 2:
        data, scales = data[0], scales[0]
    return NVFP4Tensor(data, to_blocked(scales).view(torch.float8_e4m3fn), global_scale)


def finite_amax(x: torch.Tensor, per_row: bool) -> torch.Tensor:
    """The largest finite magnitude of each matrix or row. A NaN thus spoils only its own block."""
    stack = x if x.dim() == 3 else x.unsqueeze(0)
    count, rows, _ = stack.shape
    amax = stack.new_zeros((count, rows) if per_row else count, dtype=torch.float32)
    for index in range(count if stack.numel() else 0):
        for part in elementwise_slices(x):
            finite = stack[index, part].float().abs().nan_to_num(nan=0.0, posinf=0.0)
            if per_row:
                amax[index, part] = finite.amax(-1)
            else:
                amax[index] = torch.maximum(amax[index], finite.amax())
    return amax.reshape((*x.shape[:-1], 1) if per_row else x.shape[:-2])


def global_scale_for(amax: torch.Tensor, largest_block_scale: float = E4M3_MAX) -> torch.Tensor:
    scale = amax / torch.full_like(amax, E2M1_MAX * largest_block_scale)
    return torch.where(scale == 0, 1.0, scale)


def block_scales(magnitude: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """The e4m3 bytes that bring the largest value of each block [..., 16] nearest to the code 6."""
    amax = magnitude.amax(dim=-1, keepdim=True)
    wanted = amax / (E2M1_MAX * global_scale)
    wanted = torch.where((wanted == 0) | (amax == 0), 1.0, wanted)
    rounded = wanted.clamp(E4M3_SMALLEST, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    usable = amax.isfinite() & ~wanted.isnan() & ~(global_scale < 0)
    return torch.where(usable, rounded, E4M3_NAN_BYTE)


def _quantize_rows(x: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, ...]:
    blocks = x.float().unflatten(1, (x.shape[1] // BLOCK, BLOCK))
    magnitude = blocks.abs()
    scales = block_scales(magnitude, global_scale)
    step = scales.view(torch.float8_e4m3fn).float() * global_scale
    return round_to_e2m1(magnitude / step, blocks < 0).flatten(1), scales.squeeze(-1)


def quantize_shared(
    x: torch.Tensor, input_scales: Sequence[torch.Tensor], out: NVFP4Tensor | None = None
) -> NVFP4Tensor:
    """Quantizes a layer's input. Without input scales, each row gets a dynamic one."""
    result = quantize(x, largest_of(input_scales), per_row=not input_scales)
    if out is None:
        return result
    for own, part in zip(tensors_of(out), tensors_of(result), strict=True):
        own.copy_(part)
    return out


def largest_of(input_scales: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The largest input scale clips no value that any of them was calibrated on."""
    largest = None
    for scales in input_scales:
        own = scales.amax() if scales.ndim else scales
        largest = own if largest is None else torch.maximum(largest, own)
    return largest
