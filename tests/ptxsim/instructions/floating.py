"""Float arithmetic. Approximate instructions are computed as well as float32 allows."""

import numpy as np

from tests.ptxsim.decoding import dtype_of, instruction
from tests.ptxsim.instructions.integer import COMPARISONS, decode_comparison
from tests.ptxsim.number_formats import narrow, widen

_SMALLEST_NORMAL = np.finfo(np.float32).tiny

_OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "min": np.fmin,
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}


def flush(values):
    return values * (np.abs(values) >= _SMALLEST_NORMAL)


def _fma_rounding_down(a, b, c):
    exact = a.astype(np.float64) * b + c
    nearest = exact.astype(np.float32)
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _of_magnitudes(function):
    """Applies `function` to magnitudes, and gives the result the XOR of the operands' signs."""

    def with_sign(a, b):
        magnitude = function(np.abs(a), np.abs(b))
        return np.where(np.signbit(a) ^ np.signbit(b), -magnitude, magnitude)

    return with_sign


def _divide_approximately(a, b):
    """The reciprocal of a divisor beyond 2^126 is flushed to zero."""
    return np.where(np.abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)


@instruction(*_OPERATIONS, floating=True)
def arithmetic(op):
    kind, *mixed = op.types
    function = _OPERATIONS[op.name]
    if op.name in ("min", "max") and op.take("NaN"):
        function = np.minimum if op.name == "min" else np.maximum
    if op.name in ("min", "max") and op.take("xorsign"):
        op.need("abs")
        function = _of_magnitudes(function)
    elif op.name in ("min", "max"):
        function = _of_any_count(function)
    if op.name == "fma" and kind == "f32" and op.take("rm"):
        function = _fma_rounding_down
    if op.name == "div" and op.take("approx"):
        function = _divide_approximately
    op.ignore("rn", "approx", "full")
    if kind.startswith("f32") and op.take("ftz"):
        function = _flushing(function)
    if op.take("sat"):
        function = _saturating(function)
    if mixed:
        # All operands but the last are 16-bit.
        halves = mixed * (len(op.operands) - 2)
        return op.compute(
            lambda *xs: function(*(widen(x, mixed[0]) for x in xs[:-1]), xs[-1]),
            kind,
            *halves,
            kind,
        )
    if kind in ("f32", "f64"):
        return op.compute(function, kind)
    element, dtype = kind.removesuffix("x2"), dtype_of(kind)

    def packed(*operands):
        operands = map(np.ascontiguousarray, operands)
        if element == "f32":
            return function(*(bits.view(np.float32) for bits in operands)).view(dtype)
        values = (widen(bits.view(np.uint16), element).astype(np.float64) for bits in operands)
        return narrow(function(*values), element).view(dtype)

    return op.compute(packed, kind)


def _of_any_count(function):
    return lambda *operands: function.reduce(operands)


def _flushing(function):
    return lambda *operands: flush(function(*map(flush, operands)))


def _saturating(function):
    return lambda *operands: np.fmin(np.fmax(function(*operands), 0), 1)


@instruction("setp", floating=True)
def compare(op):
    kind = op.types[0].removesuffix("x2")
    name = op.need(*COMPARISONS, *(f"{name}u" for name in COMPARISONS), "nan", "num")
    flushes = op.take("ftz")

    def test(a, b):
        if kind.endswith("16"):
            a, b = widen(a, kind), widen(b, kind)
        if flushes:
            a, b = flush(a), flush(b)
        unordered = np.isnan(a) | np.isnan(b)
        if name in ("nan", "num"):
            return unordered == (name == "nan")
        return np.where(unordered, name.endswith("u"), COMPARISONS[name[:2]](a, b))

    if kind == op.types[0]:
        return decode_comparison(op, test)
    readers = [op.source(operand, "b32") for operand in op.operands[1:]]
    writers = [op.destination(name, "pred") for name in op.operands[0].split("|")]

    def compare_pairs(warp, lanes):
        halves = test(*(read(warp).view(np.uint16) for read in readers)).reshape(-1, 2)
        for write, outcome in zip(writers, halves.T.copy(), strict=True):
            write(warp, lanes, outcome)

    return compare_pairs
