"""The launches of one call: a list's uploads, the GEMM, and split-K's reduction."""

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.launch_args import operand
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.scale_layout import ATOM_BYTES, ATOM_K, ATOM_ROWS
from hybrid_fp4.triton_kernels.constexprs import Spec, takes_whole_atoms
from hybrid_fp4.triton_kernels.packed_launches import lay_out, with_uploads_and_reduction
from hybrid_fp4.triton_kernels.runtime import Descriptor, Launch, Program
from hybrid_fp4.triton_kernels.scaled.gemm import scaled_gemm


def describe(problem: Problem, spec: Spec, warps: int, stages: int) -> Program:
    layout = lay_out(problem, spec)
    blocks, descriptors = layout.tiles * spec.split_k, _descriptors(problem, spec)
    gemm = Launch(scaled_gemm, blocks, layout.call, spec, warps, stages, descriptors=descriptors)
    return with_uploads_and_reduction(layout, spec, gemm)


def _descriptors(problem: Problem, spec: Spec) -> tuple[Descriptor | None, ...]:
    """The descriptors of the codes and of the scales, for `a`, `b` and `b2` in that order."""
    if not spec.use_tma:
        return (None,) * 6
    ((m, n, k),) = problem.shapes

    def codes(field: Field, count: int, rows: int, block_rows: int, gap: int = 0) -> Descriptor:
        strides, block = ((rows + gap) * k // 2, k // 2, 1), (1, block_rows, spec.block_k // 2)
        return Descriptor(operand(0, field), "u8", (count, rows, k // 2), strides, block)

    def atoms(field: Field, count: int, rows: int) -> Descriptor:
        # No side of a box may exceed 256, so an atom is described as two rows of 256 bytes.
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
