"""Checks the tensors of an NVFP4 matrix and converts them, whichever loader has read them."""

from collections.abc import Mapping, Sequence

import torch

from hybrid_fp4.checkpoint.quant_config import Scheme
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn.state_dict import modelopt
from hybrid_fp4.nn.state_dict.modelopt import (
    BLOCK_SCALES,
    CODES,
    GLOBAL_SCALE,
    INPUT_SCALE,
    StoredMatrix,
)


def checked(
    parts: StoredMatrix, names: Mapping[str, str], scheme: Scheme, rows: int, k: int
) -> StoredMatrix:
    """Checks a [rows, k] matrix, and returns it in ModelOpt's conventions, for `join`.

    `names` has the keys of `parts`, and says what an error calls each tensor.
    """
    result = {}
    for part, tensor in parts.items():
        name = names[part]
        if part in (GLOBAL_SCALE, INPUT_SCALE) and scheme.divides and tensor.is_floating_point():
            tensor, name = inverted(part, tensor), f"1 / {name}"
        try:
            modelopt.check_part(part, name, tensor, rows, k)
        except TypeError as error:
            raise ValueError(str(error)) from None
        result[part] = tensor
    if rows and k and (zeroed := _zeroed_part(result)):
        raise ValueError(f"{names[zeroed]} is damaged: it holds only zeros")
    return result


def inverted(part: str, divisor: torch.Tensor) -> torch.Tensor:
    """Turns a global or input scale that divides into one that multiplies."""
    scale = 1 / divisor.float()
    # The divisor of an input is zero if calibration never reached the layer.
    return scale.masked_fill(scale.isposinf(), 0) if part == INPUT_SCALE else scale


def _zeroed_part(matrix: StoredMatrix) -> str | None:
    """Finds a part that a broken download has filled with zeros.

    No exporter writes scales of zero. Codes of zero are right only with equal block scales, as a
    weight of zeros has them.
    """
    least, most = matrix[BLOCK_SCALES].view(torch.uint8).aminmax()
    if not matrix[GLOBAL_SCALE].any():
        return GLOBAL_SCALE
    if not most:
        return BLOCK_SCALES
    codes = matrix[CODES]
    return CODES if least != most and not codes[0].any() and not codes.any() else None


def split_stack(
    parts: StoredMatrix, name: str, experts: int, rows: int, k: int
) -> list[StoredMatrix]:
    """Returns views of each expert in a fused stack, which may be stored transposed."""
    shape = list(parts[BLOCK_SCALES].shape)
    is_transposed = shape == [experts, k // BLOCK, rows] and parts[CODES].shape[-1:] == (rows,)
    stacks = {}
    for part, tensor in parts.items():
        if part in (CODES, BLOCK_SCALES) and tensor.ndim == 3 and len(tensor) == experts:
            stacks[part] = tensor.mT if is_transposed else tensor
        elif part not in (CODES, BLOCK_SCALES) and tensor.numel() in (1, experts):
            stacks[part] = tensor.flatten().expand(experts)
        else:
            raise ValueError(
                f"the {part} of {name} must be for {experts} experts, got {list(tensor.shape)}"
            )
    return [{part: stack[index] for part, stack in stacks.items()} for index in range(experts)]


def join(
    matrices: Sequence[StoredMatrix], stacked: bool
) -> tuple[NVFP4Tensor, torch.Tensor | None]:
    """As `modelopt.join`. An expert with no input scale takes the largest of the others'."""
    scales = [matrix[INPUT_SCALE] for matrix in matrices if INPUT_SCALE in matrix]
    default = {INPUT_SCALE: max(scales, key=float)} if scales else {}
    return modelopt.join([{**default, **matrix} for matrix in matrices], stacked)
