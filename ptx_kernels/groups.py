"""Builds the structs of `csrc/common/group.cuh`, and the macros that every GEMM takes."""

import functools
import itertools
import math
from collections.abc import Sequence

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.launch_args import ScratchLayout, Word, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_ROWS
from hybrid_fp4.core.schedule import Schedule
from hybrid_fp4.core.target import RESERVED_SMEM_BYTES, Target
from hybrid_fp4.ptx_kernels.runtime.launch import Launch, Program, Source
from hybrid_fp4.ptx_kernels.runtime.structs import Array, Bytes, Struct, Words, layout_of
from hybrid_fp4.ptx_kernels.weight_caching import weight_caching

_OPERAND_MEMBERS = tuple(field.name.lower().replace("_", ".", 1) for field in Field)
_ACTIVATION_PARAMETERS = 3
_NO_PARAMETERS = Array((0.0,), _ACTIVATION_PARAMETERS)
_LISTED_IN_PARAMS = 8
_UPLOAD_BYTES = 31 * 1024  # A kernel's parameters may take 32,764 bytes.
_UPLOAD_THREADS = 64
_WIDEST_OUTPUT = 1 << 29  # TMA counts the bytes of a row with 31 bits.


def table_capacity(problem: Problem) -> int:
    """How many records the parameters hold; 0 if the table lies in global memory."""
    if problem.form != "list":
        return 1
    return _LISTED_IN_PARAMS if len(problem.shapes) <= _LISTED_IN_PARAMS else 0


def problem_defines(problem: Problem) -> dict[str, int | str]:
    return {
        "FORM": problem.form,
        "A_FORMAT": problem.a_format,
        "OUT_FORMAT": problem.epilogue.out_format,
        "ACTIVATION": problem.epilogue.activation,
        "GATED": int(problem.dual),
        "A_ROW_SCALES": int(problem.a_row_scales),
        "QUANTIZES_OUT": int(problem.quantizes_out),
        "TABLE_CAPACITY": table_capacity(problem),
    }


def has_wide_stores(problem: Problem) -> bool:
    """Whether every output row is whole 16 bytes of 16-bit values."""
    aligned = all(n % 8 == 0 and n <= _WIDEST_OUTPUT for _, n, _ in problem.shapes)
    return aligned and problem.epilogue.out_format != "fp32"


def atom_rows_spanned(block_n: int, step: int | None = None) -> int:
    """The most rows of scale atoms under a tile. It starts at a multiple of `step or block_n`."""
    return ceil_div(block_n + ATOM_ROWS - math.gcd(step or block_n, ATOM_ROWS), ATOM_ROWS)


def smem_against_crowding(ctas: int, target: Target) -> int:
    """With this much smem for each CTA, no SM can take more than its even share of `ctas`.

    They would otherwise crowd onto the SMs that the launch before frees first.
    """
    return (target.smem_bytes + RESERVED_SMEM_BYTES) // (ceil_div(ctas, target.sms) + 1)


def group_struct(problem: Problem, group: int) -> Struct:
    m, n, k = problem.shapes[group]
    words = _operand_words(group)
    given = problem.epilogue.parameters
    parameters = Array(given, _ACTIVATION_PARAMETERS) if given else _NO_PARAMETERS
    return Struct(words, m=m, n=n, k=k, count=problem.count, activation_parameters=parameters)


@functools.cache
def _operand_words(group: int) -> Words:
    return Words(operand(group, Field(0)).position, _OPERAND_MEMBERS)


class ProgramBuilder:
    """Collects a call's launches, and shares out its scratch buffer."""

    def __init__(self, problem: Problem) -> None:
        self._capacity = table_capacity(problem)
        self._uploads: list[Launch] = []
        self.scratch = ScratchLayout()

    def table(self, records: Sequence[Struct]) -> Struct:
        """A `GroupTable` of records that all have one layout."""
        if self._capacity:
            return Struct(records=Array(records, self._capacity), size=len(records))
        record_bytes = layout_of(records[0]).size
        start = self.scratch.reserve(len(records) * record_bytes)
        per_launch = _UPLOAD_BYTES // record_bytes
        for first in range(0, len(records), per_launch):
            part = records[first : first + per_launch]
            destination = scratch(start.offset + first * record_bytes)
            self._uploads.append(_upload_launch(part, per_launch, record_bytes, destination))
        return Struct(records=start, size=len(records))

    def finish(self, *launches: Launch) -> Program:
        return Program((*self._uploads, *launches), self.scratch.size)


def single_tile_table(
    problem: Problem,
    target: Target,
    schedule: Schedule,
    builder: ProgramBuilder,
    prefetching: int,
    split: int = 1,
) -> tuple[Struct, int]:
    """The table of `csrc/common/single_tile.cuh`, and the number of CTAs.

    The first `prefetching` CTAs may prefetch weights.
    """
    ends = list(
        itertools.accumulate(schedule.tiles(problem, at) for at in range(len(problem.shapes)))
    )
    caching = weight_caching(problem, target, schedule.block_m, ends[-1] * split, prefetching)
    records = [
        Struct(
            group=group_struct(problem, at),
            caching=caching,
            a_matrix_rows=m + problem.a_row_gap,
            work_end=ends[at],
        )
        for at, (m, _, _) in enumerate(problem.shapes)
    ]
    return builder.table(records), ends[-1] * split


def _upload_launch(
    records: Sequence[Struct], capacity: int, record_bytes: int, destination: Word
) -> Launch:
    words = len(records) * record_bytes // 8
    payload = Bytes(Array(records, capacity))
    return Launch(
        Source("common/upload.cu", (("PAYLOAD_BYTES", capacity * record_bytes),)),
        blocks=ceil_div(words, _UPLOAD_THREADS),
        threads=_UPLOAD_THREADS,
        params=Struct(payload=payload, destination=destination, words=words),
    )
