"""The one reference: plain torch, a few rows at a time, so memory stays bounded.

It sums in float64, where neither autocast nor a TF32 setting can change the result.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from hybrid_fp4.core.kernel import Binary, Runner
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.tensor import NVFP4Tensor, decode_rows, matrix_of, row_slices

GATES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class ReferenceKernel:
    backend = "reference"
    name = "reference"

    def declines(self, problem: Problem, target: Target) -> str | None:
        return None

    def estimate(self, problem: Problem, target: Target) -> float:
        return 0.0

    def build(self, problem: Problem, target: Target) -> list[Binary]:
        return []

    def load(self, problem: Problem, target: Target, device: torch.device) -> Runner:
        return functools.partial(compute, problem.activation)


@torch.no_grad()
def compute(activation: str | None, groups: Sequence[Operands]) -> None:
    """Fill each group's `out`, which may also be float64. Any dimension may be zero."""
    for group in groups:
        for part, begin, end in _single_products(group):
            n, k = part.b.shape
            for columns in row_slices(0, n, k) if begin < end else ():
                weights = [_values(b, columns).T for b in (part.b, part.b2) if b is not None]
                for rows in row_slices(begin, end, k):
                    a = _values(part.a, rows)
                    result = a @ weights[0]
                    if activation is not None:
                        result = GATES[activation](result) * (a @ weights[1])
                    if part.bias is not None:
                        result += part.bias[columns]
                    part.out[rows, columns] = result


def _values(matrix: NVFP4Tensor | torch.Tensor, rows: slice) -> torch.Tensor:
    if isinstance(matrix, NVFP4Tensor):
        return decode_rows(matrix, rows).double().mul_(matrix.global_scale)
    return matrix[rows].double()


def _single_products(group: Operands) -> Iterator[tuple[Operands, int, int]]:
    """Two-dimensional operands, each with the rows of `a` that they cover."""
    a, b, out, b2, bias, offsets = group
    batch = b.shape[:-2] if offsets is None else ()
    rows = math.prod(a.shape[len(batch) : -1])
    if isinstance(a, torch.Tensor):
        a, out = a.reshape(*batch, rows, a.shape[-1]), out.view(*batch, rows, out.shape[-1])
    if len(b.shape) == 2:
        yield group._replace(a=a, out=out), 0, rows
    elif offsets is None:
        for index in range(b.shape[0]):
            part = Operands(
                matrix_of(a, index) if isinstance(a, NVFP4Tensor) else a[index],
                matrix_of(b, index),
                out[index],
                b2 and matrix_of(b2, index),
                bias[index] if bias is not None and bias.dim() == 2 else bias,
            )
            yield part, 0, rows
    else:
        begin = 0
        for index, wanted_end in enumerate(offsets.tolist()):
            end = min(max(wanted_end, begin), rows)
            yield Operands(a, matrix_of(b, index), out, b2 and matrix_of(b2, index)), begin, end
            begin = end
        out[begin:] = 0
