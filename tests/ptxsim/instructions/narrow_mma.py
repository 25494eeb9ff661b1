"""`mma.sync` on 8-bit operands, and sm_120's on NVFP4 ones with block scales.

Fragments hold the same bytes as the 16-bit form's: 32 bytes of K for each row.
"""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions.warp_matrix import as_accumulators
from tests.ptxsim.number_formats import E2M1_PAIRS, E4M3, UE4M3, dot


def _rows_of_bytes(registers):
    """Turns [2 or 4, 32] registers into [8 or 16, 32] bytes. Fragments go down, then across."""
    return registers.view(np.uint8).reshape(2, -1, 16).transpose(1, 0, 2).reshape(-1, 32)


def _multiplier(op, left, right):
    """`left` and `right` turn a warp and an operand's rows of bytes into rows of numbers."""
    op.converge()
    op.need("row")
    op.need("col")
    writers = [op.destination(register, "f32") for register in op.operands[0]]
    readers = [
        [op.source(register, held) for register in registers]
        for registers, held in zip(op.operands[1:4], ("b32", "b32", "f32"), strict=True)
    ]

    def run(warp, lanes):
        a, b, c = (np.array([read(warp) for read in operand]) for operand in readers)
        product = dot(left(warp, _rows_of_bytes(a)), right(warp, _rows_of_bytes(b)).T)
        for write, values in zip(writers, c + as_accumulators(product), strict=True):
            write(warp, lanes, values)

    return run


@instruction("mma.sync.aligned.m16n8k32")
def multiply_fp8(op):
    require(op.types == ["f32", "e4m3", "e4m3", "f32"], Rule.UNKNOWN, op.types)
    if len(op.operands) == 4:
        return _multiplier(op, *[lambda warp, rows: E4M3[rows]] * 2)
    for qualifier in ("kind::mxf8f6f4", "block_scale", "scale_vec::1X", "ue8m0"):
        op.need(qualifier)

    def with_unit_scales(register):
        """With a scale of 1 in every byte of every lane, the selectors do not matter."""
        read = op.source(register, "b32")

        def values(warp, rows):
            require(np.all(read(warp) == 0x7F7F7F7F), Rule.UNKNOWN, "FP8 scales other than 1")
            return E4M3[rows]

        return values

    return _multiplier(op, with_unit_scales(op.operands[4]), with_unit_scales(op.operands[6]))


@instruction("mma.sync.aligned.m16n8k64")
def multiply_block_scaled(op):
    for qualifier in ("kind::mxf4nvf4", "block_scale", "scale_vec::4X", "ue4m3"):
        op.need(qualifier)
    require(op.types == ["f32", "e2m1", "e2m1", "f32"], Rule.UNKNOWN, op.types)
    quads = 4 * np.arange(8)

    def scaled(register, selectors, lanes_of):
        byte, thread = (int(selector, 0) for selector in selectors)
        require(byte == 0, Rule.ILLEGAL, "four scales fill their register")
        read, lanes = op.source(register, "b32"), lanes_of(thread)

        def values(warp, rows):
            scales = UE4M3[read(warp)[lanes].view(np.uint8)].reshape(-1, 4, 1)
            return (E2M1_PAIRS[rows].reshape(-1, 4, 16) * scales).reshape(-1, 64)

        return values

    # Two lanes of quad g hold the scales of A's rows g and g + 8. One holds those of B's row g.
    left = scaled(*op.operands[4:6], lambda pair: np.concatenate([quads, quads + 1]) + 2 * pair)
    return _multiplier(op, left, scaled(*op.operands[6:8], lambda lane: quads + lane))
