"""Small, awkward MoE layers, and their comparison with float64.

A hidden value that rounds the other way would move a whole row of the output. So the second half is
held against the hidden values that the first really wrote.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import Activation, ClampedSwiGLU, Epilogue
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.problem import MoeProblem, Problem
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.base import load_program
from hybrid_fp4.ptx_kernels.moe_gemv.kernel import KERNEL
from hybrid_fp4.ptx_kernels.moe_gemv.operands import MoeOperands

_EXPERTS = 5
_INPUT_SCALES = 130  # More than a warp loads at once.


class Case(NamedTuple):
    tokens: int
    top_k: int
    widths: tuple[int, int, int]
    """Of the input, the hidden rows and the output."""
    x_format: str = "bf16"
    a_format: str = "bf16"
    input_scale: float | None = None
    activation: Activation = "silu"
    gated: bool = True

    @property
    def problem(self) -> MoeProblem:
        def gemm(n: int, k: int, epilogue: Epilogue) -> Problem:
            shapes = ((self.tokens * self.top_k, n, k),)
            is_dynamic = self.a_format == "fp4" and self.input_scale is None
            return Problem("experts", shapes, _EXPERTS, epilogue, self.a_format, 0, is_dynamic)

        hidden, inner, width = self.widths
        first = gemm(inner, hidden, Epilogue.of(self.gated, self.activation, self.x_format))
        return MoeProblem(first, gemm(width, inner, Epilogue(out_format=self.x_format)), self.top_k)

    def operands(self, device: torch.device) -> MoeOperands:
        """The outputs hold NaN, as does the router's weight of a pick that names no expert."""
        dtype, generator = FLOAT_DTYPES[self.x_format], torch.Generator(device).manual_seed(0)
        first, second = (
            random_groups(gemm, device, seed=half, with_bias=True, b_row_scales=self.gated)[0]
            for half, gemm in enumerate(self.problem[:2])
        )
        x = torch.randn(self.tokens, self.widths[0], generator=generator, device=device).to(dtype)
        picks = torch.arange(self.tokens * self.top_k, device=device).view(self.tokens, self.top_k)
        picks = ((picks * 3 + 2) % (_EXPERTS + 2) - 1).to(
            torch.int64 if self.gated else torch.int32
        )
        weights = torch.randn(picks.shape, generator=generator, device=device).to(dtype)
        weights[(picks < 0) | (picks >= _EXPERTS)] = math.nan
        scales: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        if self.input_scale is not None:
            rising = torch.linspace(0.1, 1, _INPUT_SCALES, device=device) * self.input_scale
            scales = [rising[:3].clone(), rising], [rising / 2]
        second = second._replace(a=first.out, out=second.out[: self.tokens], offsets=picks)
        return MoeOperands(first._replace(a=x, offsets=picks), second, weights, scales)


# K is longer than the loads in flight, or shorter than the warps, and ends inside a block.
CASES = (
    Case(1, 8, (2208, 416, 200)),
    Case(3, 2, (160, 1312, 37), "fp16", "fp16", activation="relu2", gated=False),
    Case(2, 3, (1056, 96, 136), "bf16", "fp4", None, ClampedSwiGLU(1.5, 1.702, 1.0)),
    Case(2, 5, (288, 160, 72), "fp32", "fp4", 0.01, "gelu"),
)


def in_several_sizes(target: Target) -> list[Target]:
    """With fewer SMs, the small cases get the tiles of large layers."""
    return [target, target._replace(sms=48), target._replace(sms=24)]


def find_fault(target: Target, device: torch.device) -> str | None:
    for sized in in_several_sizes(target):
        for case in CASES:
            operands = case.operands(device)
            program = KERNEL.program(case.problem, operands.routing, sized)
            load_program(program, sized, device).start(operands.words())
            if mismatch := first_mismatch(case.problem, operands):
                return f"{case}: {mismatch}"
    return None


def first_mismatch(problem: MoeProblem, operands: MoeOperands) -> str | None:
    """Describes the first wrong element of a finished call, if any."""
    gate_up, down, weights, scales = operands
    assert isinstance(gate_up.a, torch.Tensor)
    rows = gate_up.a.repeat_interleave(operands.routing.picks_per_input, 0)
    hidden = _for_each_pick(problem.gate_up, gate_up, rows, scales[0])
    values, slack = (
        part.unflatten(0, weights.shape)
        for part in _for_each_pick(problem.down, down, gate_up.out, scales[1])
    )
    factors = torch.where(_keys(down) < problem.down.count, weights.flatten(), 0).double()
    factors = factors.view(*weights.shape, 1)
    slack = slack + values.abs() * (problem.top_k * 2.0**-23)
    result = accuracy.Expected((values * factors).sum(1), (slack * factors.abs()).sum(1))
    return accuracy.first_mismatch([gate_up.out, down.out], [hidden, result])


def _keys(group: Operands) -> torch.Tensor:
    """A pick that names no expert gets the number of experts."""
    assert group.offsets is not None
    picks, count = group.offsets.flatten(), group.b.shape[0]
    return torch.where(picks < 0, count, picks).clamp(max=count)


def _for_each_pick(
    problem: Problem, group: Operands, rows: torch.Tensor, scales: Sequence[torch.Tensor]
) -> accuracy.Expected:
    keys, order = _keys(group).sort()
    ends = torch.searchsorted(keys, torch.arange(problem.count).to(keys), right=True).int()
    rows, out = rows[order], rows.new_empty(problem.shapes[0][:2])
    if problem.a_format == "fp4":
        on_cpu = quantizer.quantize_shared(rows.cpu(), [scale.cpu() for scale in scales])
        group = group._replace(a=on_cpu.to(rows.device))
    else:
        group = group._replace(a=rows.to(FLOAT_DTYPES[problem.a_format]))
    values, slack = accuracy.expect(problem.epilogue, group._replace(out=out, offsets=ends))
    return accuracy.Expected(values[order.argsort()], slack[order.argsort()])
