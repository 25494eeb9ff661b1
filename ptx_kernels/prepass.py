"""The launch of `csrc/prepass/prepass.cu`, which converts a GEMM's tokens into scratch memory."""

from collections.abc import Sequence
from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.launch_args import Word, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS, COMB_ROWS
from hybrid_fp4.core.target import Target
from hybrid_fp4.ptx_kernels.groups import (
    ProgramBuilder,
    group_struct,
    smem_against_crowding,
    table_capacity,
)
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Struct

_PADDED_K = 128
_SPAN_VALUES = 1024
_WARPS, _MOST_WARPS = 4, 32
_SCAN_SMEM_BYTES = _MOST_WARPS * 33 * 4  # What the kernel for FP8 declares itself.
_HALF_AN_SM_WARPS = 32
_NO_FP8_SCALES = Struct(tokens=scratch(), weights=scratch())


class Prepass(NamedTuple):
    """The form in which a GEMM wants its tokens."""

    in_fp8: bool
    permuted: bool

    def row_bytes(self, k: int) -> int:
        return round_up(k, _PADDED_K) * (1 if self.in_fp8 else 2)

    def token_bytes(self, problem: Problem, index: int) -> int:
        """The size of one group's converted tokens."""
        return _token_rows(problem, index) * self.row_bytes(problem.shapes[index][2])


class GroupInputs(NamedTuple):
    """What the GEMM reads for one group, with or without a prepass."""

    position: int
    """The group's index in the problem."""
    group: Struct
    tokens: Word
    fp8_scales: Struct


def reserve(
    prepass: Prepass | None, problem: Problem, builder: ProgramBuilder, index: int
) -> GroupInputs:
    """Takes the scratch memory that the prepass fills for one group."""
    tokens, fp8_scales = operand(index, Field.A_DATA), _NO_FP8_SCALES
    if prepass:
        tokens = builder.scratch.reserve(prepass.token_bytes(problem, index))
    if prepass and prepass.in_fp8:
        weight_rows = (1 + problem.dual) * problem.count * problem.shapes[index][1]
        fp8_scales = Struct(
            tokens=builder.scratch.reserve(_token_rows(problem, index) * 4),
            weights=builder.scratch.reserve(weight_rows * 4),
        )
    return GroupInputs(index, group_struct(problem, index), tokens, fp8_scales)


def describe(
    prepass: Prepass,
    problem: Problem,
    target: Target,
    builder: ProgramBuilder,
    groups: Sequence[GroupInputs],
) -> Launch:
    # For FP8, a CTA holds whole rows of every group.
    most_spans = ceil_div(max(k for _, _, k in problem.shapes), _SPAN_VALUES)
    warps = round_up(_WARPS, most_spans) if prepass.in_fp8 else _WARPS
    records, ctas = [], 0
    for inputs in groups:
        m, n, k = problem.shapes[inputs.position]
        rows = _token_rows(problem, inputs.position)
        spans = most_spans if prepass.in_fp8 else ceil_div(k, _SPAN_VALUES)
        scanned_matrices = (1 + problem.dual) * problem.count if prepass.in_fp8 else 0
        combs = scanned_matrices * round_up(n, ATOM_ROWS) // COMB_ROWS
        weight_ctas = ceil_div(combs * spans, warps)
        ctas += weight_ctas + ceil_div(rows * spans, warps)
        record = Struct(
            group=inputs.group,
            tokens=inputs.tokens,
            fp8_scales=inputs.fp8_scales,
            a_matrix_rows=m + problem.a_row_gap,
            rows=rows,
            spans=spans,
            weight_ctas=weight_ctas,
            combs=combs,
            work_end=ctas,
        )
        records.append(record)
    defines = (
        ("READS_LAST", int(problem.form == "experts")),
        ("A_FORMAT", problem.a_format),
        ("TABLE_CAPACITY", table_capacity(problem)),
        ("PERMUTED", int(prepass.permuted)),
        ("FP8", int(prepass.in_fp8)),
    )
    # A larger prepass fills every SM anyway.
    may_crowd = target.capability == 90 and ctas * warps <= _HALF_AN_SM_WARPS * target.sms
    smem_bytes = smem_against_crowding(ctas, target) - _SCAN_SMEM_BYTES * prepass.in_fp8
    return Launch(
        Source("prepass/prepass.cu", defines),
        blocks=ctas,
        threads=warps * 32,
        params=builder.table(records),
        smem_bytes=smem_bytes * may_crowd,
        use_pdl=target.has_dependent_launch,
        # An SM must drain to move memory between L1 and smem, which would delay the GEMM.
        smem_carveout=target.most_carveout,
    )


def _token_rows(problem: Problem, index: int) -> int:
    """The rows of `a` in one group, over all matrices of a stack."""
    return problem.batches * ceil_div(problem.shapes[index][0], problem.a_picks or 1)
