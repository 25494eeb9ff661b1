"""`NVFP4Tensor`, and the functions that slice, inspect and dequantize it inside the library."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from hybrid_fp4.core import scale_layout
from hybrid_fp4.core.errors import describe, require_device, require_tensor
from hybrid_fp4.core.formats import BLOCK, FLOAT_DTYPES, FP32_MAX, unpack_e2m1
from hybrid_fp4.core.scale_layout import ATOM_ROWS, SCALE_DTYPES, blocked_size
from hybrid_fp4.core.wrappers import gathered, is_distributed, is_wrapper

GlobalScale = torch.Tensor | float | None

_FIELDS = ("data", "scales", "global_scale")
_SLICE_VALUES = 1 << 22


class _Inspected:
    """A slot that caches `holds_wrapper`'s answer. It is not a field, so it is never pickled."""

    __slots__ = ("_is_plain",)


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class NVFP4Tensor(_Inspected):
    """A quantized matrix [rows, K], or a stack of matrices [L, rows, K].

    Each value is `code * block scale * global scale`. Usually `quantize`, `from_rowmajor` or
    `from_blocked` makes one, since the constructor takes only the exact types and shapes below.

    Args:
        data: uint8 [..., rows, K/2], with two e2m1 codes in a byte and the even k in the low bits.
        scales: `float8_e4m3fn` [..., bytes], one scale for 16 values of a row, in the 128x4 layout.
        global_scale: fp32 [], or [L] for one per matrix, or [..., rows, 1] for one per row.

    Returns:
        An immutable object that shares the three tensors, and has them as attributes.

    Example:
        >>> w = fp4.quantize(torch.randn(128, 64))
        >>> fp4.NVFP4Tensor(w.data, w.scales, 2 * w.global_scale)
        NVFP4Tensor(shape=[128, 64], device='cpu')
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor

    def __post_init__(self) -> None:
        data, scales, global_scale = self.data, self.scales, self.global_scale
        if not type(data) is type(scales) is type(global_scale) is torch.Tensor:
            for name in _FIELDS:
                if is_distributed(part := getattr(self, name)):
                    object.__setattr__(self, name, gathered(part))
        require_tensor("data", data, (torch.uint8,))
        require_tensor("scales", scales, (torch.float8_e4m3fn,))
        require_tensor("global_scale", global_scale, (torch.float32,))
        require_device("scales", scales.device, "data", data.device)
        require_device("global_scale", global_scale.device, "data", data.device)
        *stack, rows, k = _logical_shape(data)
        expected = (*stack, blocked_size(rows, k // BLOCK))
        if scales.shape != expected:
            raise ValueError(f"scales must be {list(expected)}, got {describe(scales)}")
        if global_scale.ndim:
            wanted = stack if global_scale.ndim == 1 else [*stack, rows, 1]
            if list(global_scale.shape) != wanted:
                per_matrix = f", {stack}" if stack else ""
                raise ValueError(
                    f"global_scale must be []{per_matrix} or {[*stack, rows, 1]}, "
                    f"got {describe(global_scale)}"
                )

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, [rows, K] or [L, rows, K]."""
        # It is derived rather than stored, so torch.compile sees a dynamic size only in `data`.
        *outer, row_bytes = self.data.shape
        return torch.Size((*outer, row_bytes * 2))

    @property
    def device(self) -> torch.device:
        """The device that holds all three tensors."""
        return self.data.device

    @classmethod
    def from_rowmajor(
        cls, data: torch.Tensor, scales: torch.Tensor, global_scale: GlobalScale = None
    ) -> NVFP4Tensor:
        """Wrap packed codes whose block scales are row-major, as checkpoints hold them.

        Args:
            data: The codes [..., rows, K/2], in uint8 or `float4_e2m1fn_x2`.
            scales: The block scales [..., rows, K/16], in `float8_e4m3fn` or uint8.
            global_scale: A number, or a tensor with one value, one per matrix, or [..., rows, 1]
                for one per row. It multiplies the values, and is 1 by default.

        Returns:
            A tensor that shares `data`, and has a reordered copy of `scales`.

        Example:
            >>> ones = torch.full((4, 8), 0x22, dtype=torch.uint8)
            >>> scales = torch.full((4, 1), 2.0).to(torch.float8_e4m3fn)
            >>> fp4.NVFP4Tensor.from_rowmajor(ones, scales, 1.5).dequantize().unique()
            tensor([3.])
        """
        data = _as_bytes(data)
        require_tensor("scales", scales, SCALE_DTYPES)
        *outer, k = _logical_shape(data)
        expected = [*outer, k // BLOCK]
        if list(scales.shape) != expected:
            raise ValueError(f"scales must be {expected}, got {describe(scales)}")
        return cls.from_blocked(data, scale_layout.to_blocked(scales), global_scale)

    @classmethod
    def from_blocked(
        cls, data: torch.Tensor, scales: torch.Tensor, global_scale: GlobalScale = None
    ) -> NVFP4Tensor:
        """Wrap packed codes whose block scales are already in the 128x4 layout.

        Args:
            data: The codes [..., rows, K/2], in uint8 or `float4_e2m1fn_x2`.
            scales: The block scales with their padding, in `float8_e4m3fn` or uint8. They may have
                any shape that holds the right number of bytes.
            global_scale: As in `from_rowmajor`.

        Returns:
            A tensor that shares `data` and, if they are contiguous, `scales`.

        Example:
            >>> codes = torch.zeros(4, 8, dtype=torch.uint8)
            >>> scales = fp4.to_blocked(torch.ones(4, 1).to(torch.float8_e4m3fn))
            >>> fp4.NVFP4Tensor.from_blocked(codes, scales).shape
            torch.Size([4, 16])
        """
        data = _as_bytes(data)
        require_tensor("scales", scales, SCALE_DTYPES)
        *stack, rows, k = shape = _logical_shape(data)
        expected = (*stack, blocked_size(rows, k // BLOCK))
        if scales.numel() != math.prod(expected):
            raise ValueError(
                f"scales must hold {math.prod(expected)} bytes in 128x4 order for {list(shape)} "
                f"values, got {describe(scales)}"
            )
        scales = gathered(scales).view(torch.float8_e4m3fn).reshape(expected)
        return cls(data, scales, as_global_scale(global_scale, shape, data.device))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Compute the values as an ordinary tensor.

        Args:
            dtype: fp16, bf16, fp32 or float64. The scales are applied in fp32, or in float64 if
                that is the type, and the result is then rounded to `dtype`.

        Returns:
            A new tensor of this shape, on this device.

        Example:
            >>> fp4.quantize(torch.full((1, 16), 3.0)).dequantize(torch.bfloat16).unique()
            tensor([3.], dtype=torch.bfloat16)
        """
        if dtype is not torch.float64 and dtype not in FLOAT_DTYPES.values():
            raise TypeError(f"dtype must be a 16-, 32- or 64-bit float type, got {dtype}")
        wide = torch.promote_types(dtype, torch.float32)
        if not torch.compiler.is_compiling() and holds_wrapper(self):
            # A batched or a fake tensor cannot be written into a plain result, slice by slice.
            scales = rowmajor_scales(self).float().repeat_interleave(BLOCK, -1)
            values = (unpack_e2m1(self.data) * scales).to(wide)
            return (values * broadcast_to_rows(self.global_scale, self.shape)).to(dtype)
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        if not result.numel():
            return result
        for index, out in enumerate(result if len(self.shape) == 3 else [result]):
            source = matrix_of(self, index)
            for rows in row_slices(0, *source.shape):
                out[rows] = dequantize_rows(source, rows).to(wide) * global_scale_of(source, rows)
        return result

    def to(self, device: torch.device | str | int) -> NVFP4Tensor:
        """Move the tensor to a device, without changing its bits.

        Args:
            device: A device, its name, or the index of a GPU. For another type, use `dequantize`.

        Returns:
            A tensor on that device. It shares this one's memory if the device is the same.

        Example:
            >>> fp4.quantize(torch.randn(128, 64)).to("meta").device
            device(type='meta')
        """
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, got {device!r}; use dequantize for a dtype")
        return NVFP4Tensor(
            self.data.to(device), self.scales.to(device), self.global_scale.to(device)
        )

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={list(self.shape)}, device='{self.device}')"


def uninitialized(
    x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool = False
) -> NVFP4Tensor:
    """Allocates the result of quantizing `x`, and a global scale for it if none is given."""
    *stack, rows, k = x.shape
    device, scale_bytes = x.device, blocked_size(rows, k // BLOCK)
    data = torch.empty(*stack, rows, k // 2, dtype=torch.uint8, device=device)
    scales = torch.empty(*stack, scale_bytes, dtype=torch.float8_e4m3fn, device=device)
    if global_scale is None:
        size = (*stack, rows, 1) if per_row else stack
        global_scale = torch.empty(size, dtype=torch.float32, device=device)
    return unchecked(data, scales, global_scale)


def unchecked(data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor) -> NVFP4Tensor:
    """Builds a tensor from parts that are known to fit, without the constructor's slow checks."""
    tensor = object.__new__(NVFP4Tensor)
    object.__setattr__(tensor, "data", data)
    object.__setattr__(tensor, "scales", scales)
    object.__setattr__(tensor, "global_scale", global_scale)
    return tensor


def holds_wrapper(tensor: NVFP4Tensor) -> bool:
    """Whether a field is a wrapper. The fields are frozen, so `_is_plain` can cache the answer."""
    found = is_wrapper(tensor.data) | is_wrapper(tensor.scales) | is_wrapper(tensor.global_scale)
    object.__setattr__(tensor, "_is_plain", not found)
    return found


def take(
    tensor: NVFP4Tensor, rows: slice = slice(None), columns: slice = slice(None)
) -> NVFP4Tensor:
    """Slices the rows and the K of each matrix. `columns` must hold whole blocks."""
    first, end, _ = columns.indices(tensor.shape[-1])
    # A part may begin inside a 128x4 atom, so the scales are cut in row-major order.
    scales = rowmajor_scales(tensor)[..., rows, first // BLOCK : end // BLOCK]
    scale = tensor.global_scale[..., rows, :] if has_row_scales(tensor) else tensor.global_scale
    data = tensor.data[..., rows, first // 2 : end // 2]
    return NVFP4Tensor(data, scale_layout.to_blocked(scales), scale)


def rowmajor_scales(tensor: NVFP4Tensor) -> torch.Tensor:
    """A copy of the block scales, as [..., rows, K/16]."""
    *_, rows, k = tensor.shape
    return scale_layout.from_blocked(tensor.scales, rows, k // BLOCK)


def broadcast_to_rows(global_scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A view of the global scale as [..., rows, 1], for values of the given shape."""
    per_matrix = global_scale.ndim == 1
    return (global_scale[:, None, None] if per_matrix else global_scale).expand(*shape[:-1], 1)


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    return gathered(tensor.detach()).clone(memory_format=torch.contiguous_format)


def tensors_of(value: NVFP4Tensor | torch.Tensor) -> tuple[torch.Tensor, ...]:
    if isinstance(value, NVFP4Tensor):
        return value.data, value.scales, value.global_scale
    return (value,)


def has_row_scales(tensor: NVFP4Tensor) -> bool:
    return tensor.global_scale.ndim > 1


def global_scale_of(matrix: NVFP4Tensor, rows: slice) -> torch.Tensor:
    """The global scale of some rows, in a shape that broadcasts over their values."""
    return matrix.global_scale[rows] if has_row_scales(matrix) else matrix.global_scale


def matrix_of(tensor: NVFP4Tensor, index: int) -> NVFP4Tensor:
    """A view of one matrix of a stack. A tensor that is no stack is returned for any index."""
    if len(tensor.shape) == 2:
        return tensor
    scale = tensor.global_scale
    return NVFP4Tensor(
        tensor.data[index], tensor.scales[index], scale[index] if scale.dim() else scale
    )


def row_slices(begin: int, end: int, k: int) -> list[slice]:
    """Cuts a range of rows into slices that take little memory once they are dequantized."""
    step = min(max(_SLICE_VALUES // max(k, 1) // ATOM_ROWS, 1), 16) * ATOM_ROWS
    return [slice(start, min(start + step, end)) for start in range(begin, end, step)]


def elementwise_slices(x: torch.Tensor) -> list[slice]:
    """Cuts the rows of a matrix, or of each in a stack, for a chain of elementwise ops.

    On a CPU the slices are an eighth as large, so that the ops' many temporaries stay in the cache.
    On a GPU that would only add launches.
    """
    *_, rows, k = x.shape
    return row_slices(0, rows, 8 * k if x.is_cpu else k)


def dequantize_rows(matrix: NVFP4Tensor, rows: slice) -> torch.Tensor:
    """Codes times block scales, which is exact in fp32. The global scale is left out."""
    cols = matrix.shape[1] // BLOCK
    first = rows.start // ATOM_ROWS * ATOM_ROWS
    atoms = matrix.scales[blocked_size(first, cols) : blocked_size(rows.stop, cols)]
    scales = scale_layout.from_blocked(atoms, rows.stop - first, cols)[rows.start - first :]
    values = unpack_e2m1(matrix.data[rows])
    values.view(len(values), cols, BLOCK).mul_(scales.float().unsqueeze(-1))
    return values


def as_global_scale(
    value: GlobalScale, shape: tuple[int, ...], device: torch.device
) -> torch.Tensor:
    """Converts a user's global scale to fp32 [], [L] or [..., rows, 1], copying only if needed."""
    if value is None:
        value = 1.0
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        if not abs(value) <= FP32_MAX:
            raise ValueError(f"global_scale must be finite in fp32, got {value}")
        return torch.full((), value, dtype=torch.float32, device=device)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        raise TypeError(f"global_scale must be a number or a float tensor, got {describe(value)}")
    value = gathered(value)
    if value.requires_grad or value.dtype != torch.float32 or value.device != device:
        value = value.detach().to(device, torch.float32)
    if not value.ndim:
        return value
    if value.numel() == 1:
        return value.reshape(())
    if len(shape) == 3 and value.numel() == shape[0]:
        return value.reshape(shape[0])
    per_row = [*shape[:-1], 1]
    if list(value.shape) == per_row:
        return value
    raise ValueError(
        f"global_scale must be one number, one per matrix of a stack, or {per_row} for one per "
        f"row, for {list(shape)} values, got {describe(value)}"
    )


def _as_bytes(data: torch.Tensor) -> torch.Tensor:
    require_tensor("data", data, (torch.uint8, torch.float4_e2m1fn_x2))
    return gathered(data).resolve_neg().view(torch.uint8)


def _logical_shape(data: torch.Tensor) -> tuple[int, ...]:
    shape = data.shape
    if len(shape) not in (2, 3) or shape[-1] * 2 % BLOCK:
        raise ValueError(
            "data must be [rows, K/2] or [L, rows, K/2] with K a multiple of 16, "
            f"got {describe(data)}"
        )
    *outer, row_bytes = shape
    return (*outer, row_bytes * 2)
