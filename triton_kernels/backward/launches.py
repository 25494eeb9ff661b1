"""The one launch of each kernel of training."""

from dataclasses import replace

from hybrid_fp4.core.arithmetic import ceil_div
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.launch_args import Word, operand, scratch
from hybrid_fp4.core.operands import Field
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.triton_kernels import arguments
from hybrid_fp4.triton_kernels.backward import gate, weights
from hybrid_fp4.triton_kernels.constexprs import Spec
from hybrid_fp4.triton_kernels.runtime import Call, Launch

# As in any GEMM, `block_n` counts columns of the output and `block_k` the terms of a step. Here
# those are the weights' columns and the weights' rows.
_SLICE_TILE = Spec(block_n=512, block_k=16)
_EXPERTS_TILE = Spec("experts", block_m=128, block_n=128, block_k=64)
_SLICE_FIELDS = (*range(Field.B_DATA, Field.B2_DATA), Field.OUT)


def dequantize_columns(n: int, k: int, first: int, width: int, name: str) -> Launch:
    """Takes `words_of` the matrix, and then the address of the result, in the format `name`."""
    spec = replace(_SLICE_TILE, a_format=name)
    words: dict[int, int | Word] = {field: Word(place) for place, field in enumerate(_SLICE_FIELDS)}
    unused = Word(0)  # The kernel has no scratch buffer, so any word serves for its addresses.
    extras = arguments.Extras(0, n, k, 1, 0, unused, unused, 0, 0)
    columns = arguments.Slice(first, width, unused, unused, unused)
    call: Call = (*(words.get(field, 0) for field in Field), *extras, *columns)
    blocks = ceil_div(n, spec.block_k) * ceil_div(width, spec.block_n)
    return Launch(weights.dequantize_columns, blocks, call, spec)


def experts_input_gradient(m: int, n: int, k: int, count: int, name: str) -> Launch:
    """Takes the words of an `Operands` whose `a` is the result's gradient, in the format `name`."""
    spec = replace(
        _EXPERTS_TILE,
        a_format=name,
        expert_slots=max(1 << count.bit_length(), 32),
        n_multiple=1 if n % 8 else 8,
    )
    blocks = spec.schedule.tiles(Problem("experts", ((m, k, n),), count), 0)
    extras = arguments.Extras(m, n, k, count, m, scratch(), scratch(), 0, 0)
    call: Call = (*(operand(0, field) for field in Field), *extras)
    return Launch(weights.experts_input_gradient, blocks, call, spec, warps=8, stages=2)


def apply_gate(count: int, epilogue: Epilogue, in_format: str) -> Launch:
    """Takes the addresses of gate, up and the result as its words."""
    spec = gate.GateSpec(epilogue, in_format, in_format, 1 if count % 8 else 8)
    call: Call = (count, *map(Word, range(3)))
    return Launch(gate.apply_gate, ceil_div(count, gate.BLOCK.value), call, spec, warps=8)


def gate_gradients(count: int, epilogue: Epilogue, in_format: str, gradient_format: str) -> Launch:
    """Takes the addresses of gate, up, the result's gradient, and those of gate and of up."""
    spec = gate.GateSpec(epilogue, in_format, gradient_format, 1 if count % 8 else 8)
    call: Call = (count, *map(Word, range(5)))
    return Launch(gate.gate_gradients, ceil_div(count, gate.BLOCK.value), call, spec, warps=8)
