"""Integer arithmetic, logic, bit fields, comparison and moves."""

import numpy as np

from tests.ptxsim.decoding import dtype_of, instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.lanes import LANE

_ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@instruction(*_ELEMENTWISE)
def elementwise(op):
    (kind,) = op.types
    function = _ELEMENTWISE[op.name]
    if not kind.endswith("x2"):
        return op.compute(function, kind)
    half = dtype_of(kind.removesuffix("x2"))
    return op.compute(lambda a, b: function(a.view(half), b.view(half)).view(a.dtype), kind)


@instruction("mov")
def move(op):
    return op.compute(lambda value: value, op.types[0])


@instruction("selp")
def select(op):
    (kind,) = op.types
    return op.compute(lambda a, b, p: np.where(p, a, b), kind, kind, kind, "pred")


@instruction("mul", "mad")
def multiply(op):
    (kind,) = op.types
    part = op.need("lo", "hi", "wide")
    dtype, bits = dtype_of(kind), int(kind[1:])
    result = f"{kind[0]}{2 * bits}" if part == "wide" else kind
    wide = dtype_of(f"{kind[0]}{2 * bits}") if bits < 64 else object
    product = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(wide) * b,
        "hi": lambda a, b: (a.astype(wide) * b.astype(wide) >> bits).astype(dtype),
    }[part]
    if op.name == "mul":
        return op.compute(product, result, kind)
    return op.compute(lambda a, b, c: product(a, b) + c, result, kind, kind, result)


@instruction("shl", "shr")
def shift(op):
    (kind,) = op.types
    function = np.left_shift if op.name == "shl" else np.right_shift
    if kind in ("b32", "u32"):
        # NumPy, like PTX, shifts everything out when the amount passes the width.
        return op.compute(function, kind)
    dtype = dtype_of(kind)
    return op.compute(lambda a, n: function(a, np.minimum(n, 64).astype(dtype)), kind, kind, "u32")


@instruction("shf")
def funnel_shift(op):
    left, clamp = op.need("l", "r") == "l", op.need("clamp", "wrap") == "clamp"

    def funnel(low, high, amount):
        amount = np.minimum(amount, 32) if clamp else amount & 31
        both = high.astype(np.uint64) << 32 | low
        return (both >> (32 - amount if left else amount)).astype(np.uint32)

    return op.compute(funnel, "b32")


@instruction("bfe")
def extract_bits(op):
    (kind,) = op.types
    dtype, bits = dtype_of(kind), int(kind[1:])

    def extract(value, start, length):
        start, length = (start & 0xFF).astype(dtype), (length & 0xFF).astype(dtype)
        spare = bits - np.minimum(length, bits)
        return (value >> start) << spare >> spare

    return op.compute(extract, kind, kind, "u32", "u32")


@instruction("bfi")
def insert_bits(op):
    (kind,) = op.types
    dtype = dtype_of(kind)

    def insert(field, value, start, length):
        start, length = (start & 0xFF).astype(dtype), (length & 0xFF).astype(dtype)
        mask = ((1 << length) - 1) << start
        return value & ~mask | field << start & mask

    return op.compute(insert, kind, kind, kind, "u32", "u32")


@instruction("prmt")
def permute_bytes(op):
    nibbles = np.arange(0, 16, 4, dtype=np.uint32)

    def permute(low, high, selector):
        pool = np.array([low, high]).T.ravel().view(np.int8)
        choice = selector[:, None] >> nibbles
        chosen = pool[LANE[:, None] * 8 + (choice & 7)]
        return np.where(choice & 8, chosen >> 7, chosen).ravel().view(np.uint32)

    return op.compute(permute, "b32")


@instruction("lop3")
def truth_table(op):
    def apply(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table.item(0) >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return op.compute(apply, "b32")


@instruction("popc", "clz", "brev", "bfind")
def count_bits(op):
    (kind,) = op.types
    require(kind in ("b32", "u32"), Rule.UNKNOWN, kind)
    from_top = op.name == "bfind" and op.take("shiftamt")
    function = {
        "popc": int.bit_count,
        "clz": lambda value: 32 - value.bit_length(),
        "brev": lambda value: int(f"{value:032b}"[::-1], 2),
        "bfind": lambda v: 32 - v.bit_length() if from_top and v else (v.bit_length() - 1) % 2**32,
    }[op.name]
    return op.compute(lambda a: np.array([function(v) for v in a.tolist()], np.uint32), kind)


@instruction("setp")
def compare(op):
    return decode_comparison(op, COMPARISONS[op.need(*COMPARISONS)])


def decode_comparison(op, test):
    (kind,) = op.types
    if name := op.take("and", "or", "xor"):
        combine = _ELEMENTWISE[name]
        return op.compute(lambda a, b, p: combine(test(a, b), p), "pred", kind, kind, "pred")
    return op.compute(test, "pred", kind)
