"""Dequantizes the FP8 layers that a checkpoint or a model has beside its NVFP4 ones."""

from collections.abc import Sequence

import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.tensor import row_slices

_USUAL_BLOCK = (128, 128)


def dequantize(
    values: torch.Tensor, scale: torch.Tensor, name: str, block: Sequence[int], out: torch.Tensor
) -> None:
    """Fills `out` from an FP8 matrix or stack, with one scale for each matrix, row or block.

    `name` is what an error calls the scale. `block` is empty if the config gives no block size.
    """
    if values.ndim == 3:
        for index, matrix in enumerate(values):
            own = scale if scale.numel() == 1 else scale[index]
            dequantize(matrix, own, name, block, out[index])
        return
    if scale.dtype == torch.uint8:  # MXFP8's powers of two.
        scale = scale.view(torch.float8_e8m0fnu)
    scale = scale.float()
    if not (scale.isfinite() & (scale >= 0)).all() or not scale.any():
        raise ValueError(f"{name} is damaged: it holds a NaN, a negative scale or only zeros")
    if scale.ndim == 1 and len(scale) not in (1, len(values)):
        raise ValueError(f"{name} must be one number or [{len(values)}], got [{len(scale)}]")
    # ModelOpt stores block scales as [rows, 1, columns, 1].
    scale = scale.flatten(1) if scale.ndim > 1 else scale.reshape(-1, 1)
    scale = scale.to(out.device)
    block_rows, block_k = _block_size(values.shape, scale.shape, name, block)
    rows, k = values.shape
    for part in row_slices(0, rows, k):
        own = scale[torch.arange(part.start, part.stop, device=out.device) // block_rows]
        out[part] = values[part].to(out.device).float() * own.repeat_interleave(block_k, 1)[:, :k]


def _block_size(
    shape: Sequence[int], scales: Sequence[int], name: str, given: Sequence[int]
) -> Sequence[int]:
    """Tries the given size first: a last block may be short, so shapes alone can be ambiguous."""
    even = [max(side // count, 1) for side, count in zip(shape, scales, strict=True)]
    for block in (given or _USUAL_BLOCK, even):
        if list(map(ceil_div, shape, block)) == list(scales):
            return block
    raise UnsupportedError(f"{name} is {list(scales)}, which fits no blocks of {list(shape)}")
