"""The host side of `csrc/epilogue/nvfp4.cuh`, with which a GEMM quantizes its own output."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.formats import BLOCK
from hybrid_fp4.core.launch_args import operand
from hybrid_fp4.core.operands import Field, Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of
from hybrid_fp4.ptx_kernels.quantizer import INPUT_SCALES, input_scale_words
from hybrid_fp4.ptx_kernels.runtime.structs import Struct, Words

_FIRST_WORD = operand(1, Field(0)).position
_MEMBERS = ("codes", "scales", "global_scale")


class QuantizingOperands(NamedTuple):
    """The one group of a problem with `quantizes_out`."""

    gemm: Operands
    """Its `out` is written only if a quantizer has to follow the GEMM."""
    result: NVFP4Tensor
    input_scales: Sequence[torch.Tensor]
    """The largest value in them becomes the result's global scale."""

    def words(self) -> tuple[int, ...]:
        addresses = (tensor.data_ptr() for tensor in tensors_of(self.result))
        return (*self.gemm.words(), *addresses, *input_scale_words(self.input_scales))


def fits_nvfp4_output(problem: Problem) -> bool:
    is_one_matrix = problem.form != "list" and problem.batches == 1
    has_whole_blocks = problem.shapes[0][1] % BLOCK == 0
    return is_one_matrix and has_whole_blocks and problem.epilogue.out_format != "fp32"


def nvfp4_members(problem: Problem) -> dict[str, Struct]:
    """The member that ends a kernel's record, if the kernel quantizes its output."""
    if not problem.quantizes_out:
        return {}
    input_scales = Struct(Words(_FIRST_WORD + len(_MEMBERS), INPUT_SCALES))
    return {"nvfp4": Struct(Words(_FIRST_WORD, _MEMBERS), input_scales=input_scales)}
