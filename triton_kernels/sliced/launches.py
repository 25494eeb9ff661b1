"""The launches of one call: convert the tokens, then convert and multiply each slice of weights.

All slices use the same buffer, which is safe because a stream runs its launches in order.
"""

from dataclasses import replace

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.launch_args import ScratchLayout, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.constexprs import Spec
from hybrid_fp4.triton_kernels.runtime import Call, Descriptor, Launch, Program, is_interpreted
from hybrid_fp4.triton_kernels.sliced import prepass
from hybrid_fp4.triton_kernels.sliced.gemm import sliced_gemm

_WARPS = 8


def describe(
    problem: Problem, target: Target, spec: Spec, slice_columns: int, stages: int
) -> Program:
    ((m, n, k),) = problem.shapes
    dtype = "fp8e4nv" if spec.in_fp8 else "bf16" if spec.a_format == "bf16" else "fp16"
    value_bytes, scale_bytes = (1, 4) if spec.in_fp8 else (2, 0)
    converts_tokens = spec.in_fp8 or spec.a_format == "fp4"
    rows_per_column = problem.count * (1 + problem.dual)
    token_rows, most_rows = problem.batches * m, rows_per_column * slice_columns

    layout = ScratchLayout()
    weights = layout.reserve(most_rows * k * value_bytes)
    weight_scales = layout.reserve(most_rows * scale_bytes)
    tokens = operand(0, Field.A_DATA)
    if converts_tokens:
        tokens = layout.reserve(token_rows * k * value_bytes)
    token_scales = layout.reserve(token_rows * scale_bytes)

    token_spec = Spec(a_format=spec.a_format, in_fp8=spec.in_fp8, use_assembly=not is_interpreted())
    weight_spec = replace(
        token_spec,
        form=spec.form,
        a_format="bf16" if dtype == "bf16" else "fp16",
        epilogue=Epilogue(gated=problem.dual),
        block_n=prepass.ROWS.value // (1 + problem.dual),
        weight_rows=prepass.ROWS.value,
    )
    launches = []
    for first in range(0, n, slice_columns):
        columns = min(slice_columns, round_up(n - first, spec.block_n))
        rows = rows_per_column * columns
        tiles = spec.schedule.tiles(problem._replace(shapes=((m, columns, k),)), 0)
        call: Call = (
            *(operand(0, field) for field in Field),
            *arguments.Extras(
                m, n, k, problem.count, m + problem.a_row_gap, tokens, scratch(), tiles, 0
            ),
            *arguments.Slice(first, columns, weights, weight_scales, token_scales),
        )
        if converts_tokens and not first:
            launches.append(Launch(prepass.convert_tokens, token_rows, call, token_spec))
        row_blocks = rows // prepass.ROWS.value
        if spec.in_fp8:
            launches.append(
                Launch(prepass.find_weight_scales, row_blocks, call, weight_spec, warps=1)
            )
        blocks = row_blocks * ceil_div(k, prepass.WEIGHT_BLOCK_K.value)
        launches.append(Launch(prepass.convert_weights, blocks, call, weight_spec))

        descriptors: tuple[Descriptor | None, ...] = (None, None)
        if spec.use_tma:
            descriptors = (
                Descriptor(tokens, dtype, (token_rows, k), (k, 1), (spec.block_m, spec.block_k)),
                Descriptor(weights, dtype, (rows, k), (k, 1), (spec.weight_rows, spec.block_k)),
            )
        # Persistent programs gain only where one tile's loads overlap the last one's epilogue.
        programs = min(tiles, target.sms) if spec.flatten else tiles
        launches.append(
            Launch(sliced_gemm, programs, call, spec, _WARPS, stages, descriptors=descriptors)
        )
    return Program(tuple(launches), layout.size)
