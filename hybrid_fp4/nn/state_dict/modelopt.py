"""A matrix as ModelOpt stores it: four tensors, with the block scales in row-major order."""

from collections.abc import Mapping, Sequence

import torch

from hybrid_fp4.core.errors import describe, require_tensor
from hybrid_fp4.core.formats import BLOCK, E4M3_NAN_BYTE
from hybrid_fp4.core.scale_layout import SCALE_DTYPES
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.core.wrappers import gathered

CODES, BLOCK_SCALES, GLOBAL_SCALE, INPUT_SCALE = PARTS = (
    "weight",
    "weight_scale",
    "weight_scale_2",
    "input_scale",
)
StoredMatrix = Mapping[str, torch.Tensor]
"""The tensors of one matrix, by their names in `PARTS`. The input scale may be absent."""


def check_part(part: str, name: str, tensor: torch.Tensor, rows: int, k: int) -> None:
    """Raises if `tensor` cannot be that `part` of a [rows, k] matrix. Errors call it `name`."""
    if part in (GLOBAL_SCALE, INPUT_SCALE):
        require_tensor(name, tensor, (torch.float32, torch.float64, torch.bfloat16, torch.float16))
        if tensor.numel() != 1 and (part == INPUT_SCALE or tensor.shape != (rows, 1)):
            per_row = f" or [{rows}, 1]" if part == GLOBAL_SCALE else ""
            raise ValueError(f"{name} must be one number{per_row}, got {describe(tensor)}")
        values = gathered(tensor.detach()).float()
        # `tolist` fails on a wrapper tensor. Both extremes are NaN if any value is.
        for value in map(float, values.aminmax() if values.numel() > 1 else values.flatten()):
            if not 0 <= value < float("inf"):
                raise ValueError(f"{name} must be finite and not negative, got {value}")
        return
    require_tensor(name, tensor, (torch.uint8,) if part == CODES else SCALE_DTYPES)
    wanted = [rows, k // (2 if part == CODES else BLOCK)]
    if list(tensor.shape) != wanted:
        raise ValueError(f"{name} must be {wanted}, got {list(tensor.shape)}")
    if part != BLOCK_SCALES or not tensor.numel():
        return
    # Every byte above the code for NaN has the sign bit set.
    if gathered(tensor).view(torch.uint8).max() >= E4M3_NAN_BYTE:
        raise ValueError(f"{name} is damaged: it holds a NaN or a negative block scale")


def join(
    matrices: Sequence[StoredMatrix], stacked: bool
) -> tuple[NVFP4Tensor, torch.Tensor | None]:
    """Copies checked matrices into one weight and its input scales.

    The weight is [E, N, K] if `stacked`. Otherwise there must be one matrix, and it is [N, K].
    """

    def gather(part: str) -> torch.Tensor:
        tensors = [gathered(matrix[part].detach()) for matrix in matrices]
        if part in (CODES, BLOCK_SCALES):
            stack = torch.stack([tensor.resolve_neg().view(torch.uint8) for tensor in tensors])
        else:
            # A global scale is one number or [rows, 1], and the matrices need not agree on which.
            scales = [scale.reshape(()) if scale.numel() == 1 else scale for scale in tensors]
            stack = torch.stack([scale.float() for scale in torch.broadcast_tensors(*scales)])
        return stack if stacked else stack[0]

    weight = NVFP4Tensor.from_rowmajor(gather(CODES), gather(BLOCK_SCALES), gather(GLOBAL_SCALE))
    return weight, gather(INPUT_SCALE) if INPUT_SCALE in matrices[0] else None
