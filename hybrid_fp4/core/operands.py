"""The tensors of one call, and the 64-bit words in which kernels receive them."""

from enum import IntEnum
from typing import NamedTuple

import torch

from hybrid_fp4.core.formats import FLOAT_CODES, FLOAT_DTYPES
from hybrid_fp4.core.tensor import NVFP4Tensor

ALIGNMENT = 16
_BIAS_CODES = {FLOAT_DTYPES[name]: code for name, code in FLOAT_CODES.items()}


class Field(IntEnum):
    """Positions in `Operands.words()`: the one declaration of every kernel's arguments.

    The words of an absent operand are zero. Strides count elements, and are zero where all matrices
    or all rows share one global scale or bias.

    A row's global scale is `global_scale[matrix * MATRIX_STRIDE + row * ROW_STRIDE]`, and a
    column's bias is `data[matrix of b * MATRIX_STRIDE + column]`.
    """

    A_DATA = 0
    A_SCALES = 1
    A_GLOBAL_SCALE = 2
    A_MATRIX_STRIDE = 3
    A_ROW_STRIDE = 4
    B_DATA = 5
    B_SCALES = 6
    B_GLOBAL_SCALE = 7
    B_MATRIX_STRIDE = 8
    B_ROW_STRIDE = 9
    B2_DATA = 10
    B2_SCALES = 11
    B2_GLOBAL_SCALE = 12
    B2_MATRIX_STRIDE = 13
    B2_ROW_STRIDE = 14
    BIAS_DATA = 15
    BIAS_FORMAT = 16
    BIAS_MATRIX_STRIDE = 17
    BIAS2_DATA = 18
    BIAS2_FORMAT = 19
    BIAS2_MATRIX_STRIDE = 20
    OFFSETS = 21
    OUT = 22


_NO_B2_OR_BIASES = (0,) * (Field.OFFSETS - Field.B2_DATA)


class Operands(NamedTuple):
    """The tensors of one group. A call has a single group, unless its problem is a list.

    Kernels may rely on the following:

    - Codes, scales, 16-bit activations and `out` are 16-byte aligned. They are also contiguous,
      apart from `Problem.a_row_gap`.
    - Biases and `offsets` are contiguous.
    - `out` overlaps nothing.

    Kernels must not rely on the padding of scales, which holds arbitrary bytes. And they must take
    sizes from the problem, since the rows of a 16-bit `a` and of `out` may span several dimensions.
    """

    a: NVFP4Tensor | torch.Tensor
    b: NVFP4Tensor
    out: torch.Tensor
    b2: NVFP4Tensor | None = None
    bias: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    bias2: torch.Tensor | None = None
    """The bias of `a @ b2.T`."""

    def words(self) -> tuple[int, ...]:
        a, b, out, b2, bias, offsets, bias2 = self
        words = words_of(a) if isinstance(a, NVFP4Tensor) else (a.data_ptr(), 0, 0, 0, 0)
        words += words_of(b)
        if b2 is None and bias is None and bias2 is None:
            words += _NO_B2_OR_BIASES
        else:
            words += (0, 0, 0, 0, 0) if b2 is None else words_of(b2)
            words += (0, 0, 0) if bias is None else _bias_words(bias)
            words += (0, 0, 0) if bias2 is None else _bias_words(bias2)
        return (*words, 0 if offsets is None else offsets.data_ptr(), out.data_ptr())


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if kernels can read it, else a copy."""
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def words_of(tensor: NVFP4Tensor) -> tuple[int, ...]:
    scale = tensor.global_scale
    matrix_stride = row_stride = 0
    if rank := scale.ndim:
        # The shape is [L], [rows, 1] or [L, rows, 1].
        matrix_stride = 0 if rank == 2 else scale.stride(0)
        row_stride = 0 if rank == 1 else scale.stride(-2)
    data, scales = tensor.data.data_ptr(), tensor.scales.data_ptr()
    return data, scales, scale.data_ptr(), matrix_stride, row_stride


def _bias_words(bias: torch.Tensor) -> tuple[int, ...]:
    return bias.data_ptr(), _BIAS_CODES[bias.dtype], bias.shape[1] if bias.ndim == 2 else 0
