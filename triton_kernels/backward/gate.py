"""An activation or a gate on its own, and its gradient: one pass over memory each, in fp32."""

from dataclasses import dataclass

import triton
import triton.language as tl

from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.triton_kernels.activations import activate, slope, up_factor, up_slope
from hybrid_fp4.triton_kernels.epilogue import float_type

BLOCK = tl.constexpr(2048)


@dataclass(frozen=True)
class GateSpec:
    epilogue: Epilogue
    """Its `out_format` is that of all that the kernel writes."""
    in_format: str
    gradient_format: str
    multiple: int
    """A number that divides the count of values. A larger one allows wider loads."""


@triton.jit
def apply_gate(call: tl.tuple, spec: tl.constexpr) -> None:
    """`call` is the count of values, then the addresses of gate, up and the result."""
    places, inside = _places(call, spec)
    values = activate(_load(call[1], places, inside, spec.in_format), spec)
    if spec.epilogue.gated:
        values *= up_factor(_load(call[2], places, inside, spec.in_format), spec)
    _store(call[3], places, inside, values, spec)


@triton.jit
def gate_gradients(call: tl.tuple, spec: tl.constexpr) -> None:
    """`call` is the count, then gate, up, the result's gradient, and those of gate and of up."""
    places, inside = _places(call, spec)
    gate = _load(call[1], places, inside, spec.in_format)
    gradient = _load(call[3], places, inside, spec.gradient_format)
    if spec.epilogue.gated:
        up = _load(call[2], places, inside, spec.in_format)
        _store(call[5], places, inside, gradient * activate(gate, spec) * up_slope(up, spec), spec)
        gradient *= up_factor(up, spec)
    _store(call[4], places, inside, gradient * slope(gate, spec), spec)


@triton.jit
def _places(call: tl.tuple, spec: tl.constexpr) -> tl.tuple:
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return places, places < call[0].to(tl.int64) // spec.multiple * spec.multiple


@triton.jit
def _load(
    address: tl.tensor, places: tl.tensor, inside: tl.tensor, name: tl.constexpr
) -> tl.tensor:
    start = tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(float_type(name))), 16)
    return tl.load(start + places, inside, other=0.0).to(tl.float32)


@triton.jit
def _store(
    address: tl.tensor, places: tl.tensor, inside: tl.tensor, values: tl.tensor, spec: tl.constexpr
) -> None:
    dtype: tl.constexpr = float_type(spec.epilogue.out_format)
    start = tl.multiple_of(address.to(tl.int64).to(tl.pointer_type(dtype)), 16)
    tl.store(start + places, values.to(dtype), inside)
