"""The launches of one Triton product: table uploads, the expansion, the product, the reduction."""

import dataclasses
from typing import Any

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.launch_args import ScratchLayout, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K, ATOM_ROWS
from hybrid_fp4.triton_kernels import dequantize, epilogue, record, scaled
from hybrid_fp4.triton_kernels.launch import Call, Descriptor, Launch, Program, is_interpreted
from hybrid_fp4.triton_kernels.spec import Spec, takes_whole_atoms

_RECORDS_PER_UPLOAD = 8


def describe(
    problem: Problem,
    spec: Spec,
    dequantizes: bool,
    warps: int,
    stages: int,
    max_registers: int | None,
) -> Program:
    spec = dataclasses.replace(spec, use_assembly=not is_interpreted())
    layout = ScratchLayout()
    partials = layout.reserve(spec.partial_bytes(problem))

    records: list[Call] = []
    tiles = expansions = 0
    for index, (m, n, k) in enumerate(problem.shapes):
        padded_k = round_up(k, spec.block_k)
        expanded = layout.reserve(problem.batches * m * padded_k * 2 if dequantizes else 0)
        tiles += spec.schedule.tiles(problem, index)
        token_tiles = problem.batches * ceil_div(m, dequantize.EXPAND_BLOCK_M.value)
        expansions += token_tiles * padded_k // spec.block_k
        extras = record.Extras(
            m, n, k, problem.count, m + problem.a_row_gap, expanded, partials, tiles, expansions
        )
        records.append((*(operand(index, field) for field in Field), *extras))

    call, launches = _uploads(records, layout) if problem.form == "list" else (records[0], [])
    if dequantizes:
        expand_spec = Spec(
            "list" if spec.form == "list" else "dense",
            spec.a_format,
            k_multiple=spec.k_multiple,
            use_assembly=spec.use_assembly,
        )
        launches.append(Launch(dequantize.expand, expansions, call, expand_spec))
    product: Any = dequantize.dequantize_gemm if dequantizes else scaled.scaled_gemm
    descriptors = () if dequantizes else _descriptors(problem, spec)
    blocks = tiles * spec.split_k
    launches.append(Launch(product, blocks, call, spec, warps, stages, max_registers, descriptors))
    if spec.split_k > 1:
        slices = spec.block_m // epilogue.REDUCE_BLOCK_M.value
        launches.append(Launch(epilogue.add_partials, tiles * slices, call, spec))
    return Program(tuple(launches), layout.size)


def _descriptors(problem: Problem, spec: Spec) -> tuple[Descriptor | None, ...]:
    """For `scaled_gemm`: of the codes and the scales of `a`, `b` and `b2`."""
    if not spec.use_tma:
        return (None,) * 6
    ((m, n, k),) = problem.shapes

    def codes(field: Field, count: int, rows: int, block_rows: int, gap: int = 0) -> Descriptor:
        strides, block = ((rows + gap) * k // 2, k // 2, 1), (1, block_rows, spec.block_k // 2)
        return Descriptor(operand(0, field), "u8", (count, rows, k // 2), strides, block)

    def atoms(field: Field, count: int, rows: int) -> Descriptor:
        # No side of a box may exceed 256, so an atom is two rows.
        down, across, half = ceil_div(rows, ATOM_ROWS), k // ATOM_K, ATOM_BYTES // 2
        strides = down * across * ATOM_BYTES, across * ATOM_BYTES, ATOM_BYTES, half, 1
        shape, block = (count, down, across, 2, half), (1, 1, spec.block_k // ATOM_K, 2, half)
        return Descriptor(operand(0, field), "fp8e4nv", shape, strides, block)

    whole_atoms = takes_whole_atoms(problem, spec.block_m)
    return (
        codes(Field.A_DATA, problem.batches, m, spec.block_m, problem.a_row_gap),
        atoms(Field.A_SCALES, problem.batches, m) if whole_atoms else None,
        codes(Field.B_DATA, problem.count, n, spec.block_n),
        atoms(Field.B_SCALES, problem.count, n),
        codes(Field.B2_DATA, problem.count, n, spec.block_n) if problem.dual else None,
        atoms(Field.B2_SCALES, problem.count, n) if problem.dual else None,
    )


def _uploads(records: list[Call], layout: ScratchLayout) -> tuple[Call, list[Launch]]:
    words = [word for one in records for word in one]
    table = layout.reserve(len(words) * 8)
    per_launch = _RECORDS_PER_UPLOAD * record.WORDS.value
    launches = []
    for first in range(0, len(words), per_launch):
        part = words[first : first + per_launch]
        call = (
            scratch(table.offset + first * 8),
            len(part),
            *part,
            *[0] * (per_launch - len(part)),
        )
        launches.append(Launch(record.upload, 1, call, Spec(), warps=1))
    return (table, len(records)), launches
