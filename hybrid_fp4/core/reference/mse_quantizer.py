"""Quantization that gives each block the scale with the least squared error, on any device."""

import torch

from hybrid_fp4.core.formats import BLOCK, E2M1_MAX, round_to_e2m1
from hybrid_fp4.core.reference.quantizer import block_scales, finite_amax, global_scale_for
from hybrid_fp4.core.scale_layout import to_blocked
from hybrid_fp4.core.tensor import NVFP4Tensor, broadcast_to_rows, elementwise_slices

LARGEST_USUAL_SCALE = 256.0
"""The usual scale of the block that holds the largest value.

A block's usual scale is the one that `method="amax"` would give it. Above 256, e4m3 has six more
values for the search to try, up to 448.
"""

# The other scales to try, in e4m3 steps from the usual one, which wins ties. Two steps down clip a
# block's largest value a little, and six steps up round it to the code 4.
_STEPS = (-2, -1, 1, 2, 3, 4, 5, 6)
_SMALLEST_BYTE, _LARGEST_BYTE = 0x01, 0x7E


def quantize(
    x: torch.Tensor,
    global_scale: torch.Tensor | None,
    per_row: bool,
    importance: torch.Tensor | None,
) -> NVFP4Tensor:
    """Quantize a checked [rows, K] or [L, rows, K] tensor, a few rows at a time.

    `importance`, [K] or [L, K], weights the squared error of each column.
    """
    stack = x if x.dim() == 3 else x.unsqueeze(0)
    count, rows, k = stack.shape
    if global_scale is None:
        global_scale = global_scale_for(finite_amax(x, per_row), LARGEST_USUAL_SCALE)
    by_row = broadcast_to_rows(global_scale, stack.shape).unsqueeze(-1)
    weights = _normalized(x.new_ones(k) if importance is None else importance)
    weights = weights.expand(count, k).unflatten(1, (k // BLOCK, BLOCK))
    data = x.new_empty((count, rows, k // 2), dtype=torch.uint8)
    scales = x.new_empty((count, rows, k // BLOCK), dtype=torch.uint8)
    for index in range(count if x.numel() else 0):
        for part in elementwise_slices(x):
            data[index, part], scales[index, part] = _quantize_rows(
                stack[index, part], by_row[index, part], weights[index]
            )
    if x.dim() == 2:
        data, scales = data[0], scales[0]
    return NVFP4Tensor(data, to_blocked(scales).view(torch.float8_e4m3fn), global_scale)


def _normalized(importance: torch.Tensor) -> torch.Tensor:
    """Scales `importance` into (0, 1], so no error overflows and every block has a best scale."""
    if not importance.numel():
        return importance.float()
    wide = importance.double()
    return (wide / wide.amax(-1, keepdim=True)).nan_to_num(1.0).clamp(min=2.0**-40).float()


def _quantize_rows(
    x: torch.Tensor, global_scale: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = x.float().unflatten(1, (-1, BLOCK))
    magnitude = blocks.abs()
    best = usual = block_scales(magnitude, global_scale)
    # Errors are measured in units of the global scale, where their squares stay in range.
    scaled = magnitude / global_scale
    least = _squared_error(scaled, usual, weights)
    for step in _STEPS:
        candidate = (usual.short() + step).clamp(_SMALLEST_BYTE, _LARGEST_BYTE).byte()
        error = _squared_error(scaled, candidate, weights)
        # A block with a NaN scale has a NaN error, and so it keeps that scale.
        is_better = error < least
        best, least = candidate.where(is_better, best), error.where(is_better, least)
    unit = best.view(torch.float8_e4m3fn).float() * global_scale
    return round_to_e2m1(magnitude / unit, blocks < 0).flatten(1), best.squeeze(-1)


def _squared_error(
    magnitude: torch.Tensor, scale_bytes: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    scale = scale_bytes.view(torch.float8_e4m3fn).float()
    exact = magnitude / scale
    # Codes lie 0.5 apart below 2, 1 apart below 4, and 2 apart above.
    spacing = (exact * 0.5).floor_().clamp_(0.5, 2.0)
    nearest = (exact / spacing).round_().mul_(spacing).clamp_(max=E2M1_MAX)
    return nearest.sub_(exact).square_().mul_(weights).sum(-1, keepdim=True) * scale.square()
