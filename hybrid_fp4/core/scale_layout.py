"""The 128x4 layout of block scales, which every kernel reads.

Rows are padded to 128 and scale columns to 4, each matrix of a stack on its own. A 512-byte atom
holds 128 rows by 4 columns, and scale c of row r is at byte

    ((r // 128) * ceil(columns / 4) + c // 4) * 512 + (r % 32) * 16 + (r // 32 % 4) * 4 + c % 4
"""

import torch

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.errors import describe, require_tensor
from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.wrappers import gathered

ATOM_ROWS = 128
ATOM_COLUMNS = 4
ATOM_K = ATOM_COLUMNS * BLOCK
COMB_ROWS = 32
"""A comb is 32 rows whose scales are adjacent in an atom: four runs of 8, which lie 32 apart."""
ATOM_BYTES = ATOM_ROWS * ATOM_COLUMNS
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)


def blocked_size(rows: int, cols: int) -> int:
    """The size in bytes of one matrix's scales, padding included."""
    return round_up(rows, ATOM_ROWS) * round_up(cols, ATOM_COLUMNS)


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Reorder row-major block scales into the 128x4 layout, which the kernels read.

    Args:
        scales: [..., rows, cols] in `float8_e4m3fn` or uint8, where `cols` is K / 16.

    Returns:
        [..., bytes] of the same type. Each matrix is padded with zeros to a multiple of 128 rows
        and of 4 columns.

    Example:
        >>> fp4.to_blocked(torch.ones(130, 3, dtype=torch.uint8)).shape
        torch.Size([1024])
    """
    require_tensor("scales", scales, SCALE_DTYPES)
    if scales.dim() < 2:
        raise ValueError(f"scales must be [..., rows, cols], got {describe(scales)}")
    scales = gathered(scales)
    *stack, rows, cols = scales.shape
    down, across = ceil_div(rows, ATOM_ROWS), ceil_div(cols, ATOM_COLUMNS)
    padded = scales.new_zeros((*stack, down * ATOM_ROWS, across * ATOM_COLUMNS), dtype=torch.uint8)
    padded[..., :rows, :cols] = scales.view(torch.uint8)
    atoms = padded.view(*stack, down, 4, 32, across, ATOM_COLUMNS).transpose(-4, -2)
    return atoms.reshape(*stack, blocked_size(rows, cols)).view(scales.dtype)


def from_blocked(blocked: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """Reorder block scales from the 128x4 layout into row-major order, and drop the padding.

    Args:
        blocked: [..., bytes] in `float8_e4m3fn` or uint8. One matrix's scales may have any shape.
        rows: The rows of each matrix, without padding.
        cols: The scales in each row, without padding: K / 16.

    Returns:
        [..., rows, cols] of the same type.

    Example:
        >>> w = fp4.quantize(torch.randn(130, 48))
        >>> fp4.from_blocked(w.scales, 130, 3).shape
        torch.Size([130, 3])
    """
    require_tensor("blocked", blocked, SCALE_DTYPES)
    if rows < 0 or cols < 0:
        raise ValueError(f"rows and cols must not be negative, got {rows} and {cols}")
    size = blocked_size(rows, cols)
    if blocked.dim() and blocked.shape[-1] == size:
        stack = blocked.shape[:-1]
    elif blocked.numel() == size:
        stack = torch.Size()
    else:
        raise ValueError(
            f"blocked must be [..., {size}] for {rows} rows of {cols} scales, "
            f"got {describe(blocked)}"
        )
    down, across = ceil_div(rows, ATOM_ROWS), ceil_div(cols, ATOM_COLUMNS)
    atoms = gathered(blocked).view(torch.uint8).reshape(*stack, down, across, 32, 4, ATOM_COLUMNS)
    padded = atoms.transpose(-4, -2).reshape(*stack, down * ATOM_ROWS, across * ATOM_COLUMNS)
    return padded[..., :rows, :cols].contiguous().view(blocked.dtype)
