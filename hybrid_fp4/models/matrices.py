"""What the tensors of a quantized layer stand for, whichever loader has read them."""

from collections.abc import Mapping, Sequence

import torch

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.tensor import row_slices
from hybrid_fp4.models.scheme import Scheme
from hybrid_fp4.nn import stored
from hybrid_fp4.nn.stored import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE, StoredMatrix

_USUAL_FP8_BLOCK = (128, 128)


def checked_nvfp4(
    parts: StoredMatrix, names: Mapping[str, str], scheme: Scheme, rows: int, k: int
) -> StoredMatrix:
    """A [rows, k] matrix in ModelOpt's conventions, for `stored.join`.

    Both mappings are by `stored.PARTS`. `names` says what an error calls each tensor.
    """
    checked = {}
    for part, tensor in parts.items():
        name = names[part]
        if part in (GLOBAL_SCALE, INPUT_SCALE) and scheme.divides and tensor.is_floating_point():
            tensor, name = inverted(part, tensor), f"1 / {name}"
        try:
            stored.check_part(part, name, tensor, rows, k)
        except TypeError as error:
            raise ValueError(str(error)) from None
        checked[part] = tensor
    if rows and k and (zeroed := _zeroed_part(checked)):
        raise ValueError(f"{names[zeroed]} is damaged: it holds only zeros")
    return checked


def inverted(part: str, divisor: torch.Tensor) -> torch.Tensor:
    """A global or input scale that divides, as one that multiplies."""
    scale = 1 / divisor.float()
    # An input's divisor is zero if it was never calibrated.
    return scale.masked_fill(scale.isposinf(), 0) if part == INPUT_SCALE else scale


def _zeroed_part(matrix: StoredMatrix) -> str | None:
    """No exporter writes scales of zero. A weight that really is zero has equal block scales."""
    least, most = matrix[BLOCK_SCALES].view(torch.uint8).aminmax()
    if not matrix[GLOBAL_SCALE].any():
        return GLOBAL_SCALE
    if not most:
        return BLOCK_SCALES
    codes = matrix[CODES]
    return CODES if least != most and not codes[0].any() and not codes.any() else None


def unfused(parts: StoredMatrix, name: str, experts: int, rows: int, k: int) -> list[StoredMatrix]:
    """Views of each expert in a fused stack, which ModelOpt stores transposed."""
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


def dequantize_fp8(
    values: torch.Tensor, scale: torch.Tensor, name: str, block: Sequence[int], out: torch.Tensor
) -> None:
    """Fills `out` from an FP8 matrix with a scale for all of it, or for each row or block.

    `name` is what an error calls the scale. `block` is empty if its size is not known.
    """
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
    block_rows, block_k = _fp8_block(values.shape, scale.shape, name, block)
    rows, k = values.shape
    for part in row_slices(0, rows, k):
        own = scale[torch.arange(part.start, part.stop, device=out.device) // block_rows]
        out[part] = values[part].to(out.device).float() * own.repeat_interleave(block_k, 1)[:, :k]


def _fp8_block(
    shape: Sequence[int], scales: Sequence[int], name: str, given: Sequence[int]
) -> Sequence[int]:
    """The last block along a side may be short, so the shapes alone can leave the size open."""
    even = [max(side // count, 1) for side, count in zip(shape, scales, strict=True)]
    for block in (given or _USUAL_FP8_BLOCK, even):
        if list(map(ceil_div, shape, block)) == list(scales):
            return block
    raise UnsupportedError(f"{name} is {list(scales)}, which fits no blocks of {list(shape)}")
