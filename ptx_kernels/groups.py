"""Builds the structs of `csrc/common/group.cuh`, and the macros that every product takes."""

from collections.abc import Sequence

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.words import ScratchLayout, operand, scratch
from hybrid_fp4.ptx_kernels.runtime.launch import (
    Launch,
    Program,
    Source,
    Struct,
)
from hybrid_fp4.ptx_kernels.runtime.packing import size_of

_LISTED_IN_PARAMS = 8
_UPLOAD_BYTES = 31 * 1024  # A kernel's parameters may take 32,764 bytes.
_UPLOAD_THREADS = 64


def table_capacity(problem: Problem) -> int:
    """How many records the parameters hold; 0 if the table lies in global memory."""
    if problem.form != "list":
        return 1
    return _LISTED_IN_PARAMS if len(problem.shapes) <= _LISTED_IN_PARAMS else 0


def problem_defines(problem: Problem) -> dict[str, int | str]:
    return {
        "FORM": problem.form,
        "A_FORMAT": problem.a_format,
        "OUT_FORMAT": problem.out_format,
        "ACTIVATION": problem.activation or "none",
        "TABLE_CAPACITY": table_capacity(problem),
    }


def group_struct(problem: Problem, group: int) -> Struct:
    words = (operand(group, field) for field in Field)
    return Struct((*words, *problem.shapes[group], problem.count))


class ProgramBuilder:
    """Collects a call's launches, and shares out its scratch buffer."""

    def __init__(self, problem: Problem) -> None:
        self._capacity = table_capacity(problem)
        self._uploads: list[Launch] = []
        self.scratch = ScratchLayout()

    def table(self, records: Sequence[Struct]) -> Struct:
        """A `GroupTable` of records that all have one layout."""
        record_bytes = size_of(records[0])
        if self._capacity:
            return Struct((Struct(tuple(records), self._capacity * record_bytes), len(records)))
        start = self.scratch.reserve(len(records) * record_bytes)
        per_launch = _UPLOAD_BYTES // record_bytes
        for first in range(0, len(records), per_launch):
            part = tuple(records[first : first + per_launch])
            words = len(part) * record_bytes // 8
            header = Struct((scratch(start.offset + first * record_bytes), words), size=64)
            self._uploads.append(
                Launch(
                    Source("common/upload.cu", (("PAYLOAD_BYTES", _UPLOAD_BYTES),)),
                    ceil_div(words, _UPLOAD_THREADS),
                    _UPLOAD_THREADS,
                    Struct((header, Struct(part, _UPLOAD_BYTES))),
                )
            )
        return Struct((start, len(records)))

    def finish(self, *launches: Launch) -> Program:
        return Program((*self._uploads, *launches), self.scratch.size)
