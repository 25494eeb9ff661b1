"""The launches of one call: a list's uploads, `expand`, the GEMM, and split-K's reduction."""

from dataclasses import replace

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.triton_kernels.constexprs import Spec
from hybrid_fp4.triton_kernels.dequantize.gemm import EXPAND_BLOCK_M, dequantize_gemm, expand
from hybrid_fp4.triton_kernels.packed_launches import lay_out, with_uploads_and_reduction
from hybrid_fp4.triton_kernels.runtime import Launch, Program, is_interpreted


def describe(
    problem: Problem, spec: Spec, warps: int, stages: int, max_registers: int | None
) -> Program:
    spec = replace(spec, use_assembly=not is_interpreted())
    layout = lay_out(problem, spec, EXPAND_BLOCK_M.value)
    expand_spec = Spec(
        "list" if spec.form == "list" else "dense",
        spec.a_format,
        k_multiple=spec.k_multiple,
        use_assembly=spec.use_assembly,
    )
    blocks = layout.tiles * spec.split_k
    return with_uploads_and_reduction(
        layout,
        spec,
        Launch(expand, layout.expand_programs, layout.call, expand_spec),
        Launch(dequantize_gemm, blocks, layout.call, spec, warps, stages, max_registers),
    )
