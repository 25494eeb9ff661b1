"""The reference GEMM, in plain torch. It takes a few rows at a time, so memory stays bounded.

It sums in float64, where neither autocast nor a TF32 setting can change the result.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from hybrid_fp4.core import fp8
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.kernel import Binary, Runner
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.tensor import (
    NVFP4Tensor,
    dequantize_rows,
    global_scale_of,
    matrix_of,
    row_slices,
)


@dataclass(frozen=True)
class ReferenceKernel:
    backend = "reference"
    name = "reference"
    rounds_to_fp8 = False
    cluster = 1

    def declines(self, problem: Problem, target: Target) -> str | None:
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        return 0.0

    def build(self, problem: Problem, target: Target) -> list[Binary]:
        return []

    def load(self, problem: Problem, target: Target, device: torch.device) -> Runner:
        return functools.partial(compute, problem.epilogue)


@torch.no_grad()
def compute(epilogue: Epilogue, groups: Sequence[Operands], in_fp8: bool = False) -> None:
    """Fill each group's `out`, which may also be float64. Any dimension may be zero.

    `in_fp8` rounds the operands as the FP8 kernels do. It serves only to check those kernels.
    """
    tokens_of, weights_of = (fp8.rounded_tokens, fp8.rounded_weights) if in_fp8 else (_values,) * 2
    for group in groups:
        for part, begin, end in _single_gemms(group):
            n, k = part.b.shape
            for columns in row_slices(0, n, k) if begin < end else ():
                weights = [weights_of(b, columns).T for b in (part.b, part.b2) if b is not None]
                for rows in row_slices(begin, end, k):
                    a = tokens_of(part.a, rows)
                    result = epilogue.activate(_biased(a @ weights[0], part.bias, columns))
                    if epilogue.gated:
                        result *= epilogue.up_factor(_biased(a @ weights[1], part.bias2, columns))
                    part.out[rows, columns] = result


def _biased(acc: torch.Tensor, bias: torch.Tensor | None, columns: slice) -> torch.Tensor:
    return acc if bias is None else acc.add_(bias[columns])


def _values(matrix: NVFP4Tensor | torch.Tensor, rows: slice) -> torch.Tensor:
    if isinstance(matrix, NVFP4Tensor):
        return dequantize_rows(matrix, rows).double().mul_(global_scale_of(matrix, rows))
    return matrix[rows].double()


def _single_gemms(group: Operands) -> Iterator[tuple[Operands, int, int]]:
    """Splits a group into GEMMs of one matrix each, and gives each one's range of rows of `a`."""
    a, b, out, offsets = group.a, group.b, group.out, group.offsets
    batch = b.shape[:-2] if offsets is None else ()
    rows = math.prod(a.shape[len(batch) : -1])
    if isinstance(a, torch.Tensor):
        a, out = a.reshape(*batch, rows, a.shape[-1]), out.view(*batch, rows, out.shape[-1])
    if len(b.shape) == 2:
        yield group._replace(a=a, out=out), 0, rows
    elif offsets is None:
        for index in range(b.shape[0]):
            matrix = matrix_of(a, index) if isinstance(a, NVFP4Tensor) else a[index]
            yield _with_weights(index, group._replace(a=matrix, out=out[index])), 0, rows
    else:
        begin = 0
        for index, wanted_end in enumerate(offsets.tolist()):
            end = min(max(wanted_end, begin), rows)
            yield _with_weights(index, group._replace(a=a, out=out)), begin, end
            begin = end
        out[begin:] = 0


def _with_weights(index: int, group: Operands) -> Operands:
    """Keeps one matrix of each stack of weights, and its biases."""
    a, b, out, b2, bias, _, bias2 = group
    bias, bias2 = (
        values if values is None or values.ndim == 1 else values[index] for values in (bias, bias2)
    )
    return Operands(a, matrix_of(b, index), out, b2 and matrix_of(b2, index), bias, None, bias2)
