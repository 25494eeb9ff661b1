"""What the `dequantize` and `scaled` launches share: arguments, scratch memory and split-K."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.launch_args import ScratchLayout, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.triton_kernels import arguments, epilogue
from hybrid_fp4.triton_kernels.constexprs import Spec
from hybrid_fp4.triton_kernels.runtime import Call, Launch, Program

_RECORDS_PER_UPLOAD = 8


class CallLayout(NamedTuple):
    call: Call
    """The argument that every launch after the uploads gets."""
    uploads: list[Launch]
    """For a list, the launches that write its table of records."""
    tiles: int
    expand_programs: int
    scratch_bytes: int


def lay_out(problem: Problem, spec: Spec, expand_block_m: int | None = None) -> CallLayout:
    """Makes each group's record, and reserves the scratch memory that the records point to.

    A family that first expands the tokens to 16 bits gives `expand_block_m`, the number of tokens
    that one program of that launch takes.
    """
    layout = ScratchLayout()
    partials = layout.reserve(spec.partial_bytes(problem))
    records: list[Call] = []
    tiles = expansions = 0
    for index, (m, n, k) in enumerate(problem.shapes):
        tiles += spec.schedule.tiles(problem, index)
        expanded = scratch()
        if expand_block_m:
            padded_k = round_up(k, spec.block_k)
            expanded = layout.reserve(problem.batches * m * padded_k * 2)
            expansions += problem.batches * ceil_div(m, expand_block_m) * padded_k // spec.block_k
        extras = arguments.Extras(
            m, n, k, problem.count, m + problem.a_row_gap, expanded, partials, tiles, expansions
        )
        records.append((*(operand(index, field) for field in Field), *extras))
    call, uploads = _uploads(records, layout) if problem.form == "list" else (records[0], [])
    return CallLayout(call, uploads, tiles, expansions, layout.size)


def with_uploads_and_reduction(layout: CallLayout, spec: Spec, *own: Launch) -> Program:
    """Puts a family's own launches between a list's uploads and split-K's reduction."""
    launches = [*layout.uploads, *own]
    if spec.split_k > 1:
        blocks = layout.tiles * (spec.block_m // epilogue.REDUCE_BLOCK_M.value)
        launches.append(Launch(epilogue.add_partials, blocks, layout.call, spec))
    return Program(tuple(launches), layout.scratch_bytes)


def _uploads(records: list[Call], layout: ScratchLayout) -> tuple[Call, list[Launch]]:
    """The `call` that points to a table of the records, and the launches that write the table."""
    words = [word for record in records for word in record]
    table = layout.reserve(len(words) * 8)
    per_launch = _RECORDS_PER_UPLOAD * arguments.WORDS.value
    launches = []
    for first in range(0, len(words), per_launch):
        part = words[first : first + per_launch]
        call = (
            scratch(table.offset + first * 8),
            len(part),
            *part,
            *[0] * (per_launch - len(part)),
        )
        launches.append(Launch(arguments.upload, 1, call, Spec(), warps=1))
    return (table, len(records)), launches
