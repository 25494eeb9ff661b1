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


def dequantize_columns(n: int, k: int, first: int, width: int, name: str) -> Launch:
    """Takes the words of an `Operands` with `b` and `out`. `name` is the format of `out`."""
    spec = replace(_SLICE_TILE, a_format=name)
    call = (*_record(0, n, k, 1), *arguments.Slice(first, width, scratch(), scratch(), scratch()))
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
    call = _record(m, n, k, count)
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


def _record(m: int, n: int, k: int, count: int) -> Call:
    extras = arguments.Extras(m, n, k, count, m, scratch(), scratch(), 0, 0)
    return (*(operand(0, field) for field in Field), *extras)
