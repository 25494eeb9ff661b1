"""Matrices spread over a warp's registers: `ldmatrix`, `stmatrix`, `movmatrix` and `mma.sync`.

All build on one fragment: an 8x8 matrix of 16-bit values, of which lane t holds row t // 4,
columns 2 * (t % 4) and the next.
"""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions import load_store
from tests.ptxsim.lanes import WARP_SIZE
from tests.ptxsim.memory import byte_cells
from tests.ptxsim.number_formats import bits_of, dot, widen


def _transfer(op, location):
    """Returns the space, a function from a warp to the rows' bytes, and one for `.trans`."""
    op.need_whole_warp()
    op.need("m8n8")
    require(op.types == ["b16"], Rule.UNKNOWN, op.types)
    rows, address = 8 * int(op.need("x1", "x2", "x4")[1]), op.address(location)
    axes = (0, 2, 1) if op.take("trans") else (0, 1, 2)
    return (
        op.take("shared", "shared::cta"),
        lambda warp: byte_cells(address(warp)[:rows], 16, warp.cluster.report),
        lambda data: data.view(np.uint16).reshape(-1, 8, 8).transpose(axes).ravel(),
    )


@instruction("ldmatrix")
def load_matrices(op):
    space, cells, arrange = _transfer(op, op.operands[1])
    writers = [op.destination(register, "b32") for register in op.operands[0]]

    def run(warp, lanes):
        fragments = arrange(load_store.read(warp, space, cells(warp))).view(np.uint32)
        for write, values in zip(writers, fragments.reshape(-1, WARP_SIZE), strict=True):
            write(warp, lanes, values)

    return run


@instruction("stmatrix")
def store_matrices(op):
    space, cells, arrange = _transfer(op, op.operands[0])
    readers = [op.source(register, "b32") for register in op.operands[1]]

    def run(warp, lanes):
        rows = arrange(np.array([read(warp) for read in readers]))
        load_store.write(warp, space, cells(warp), rows.view(np.uint8).reshape(-1, 16))

    return run


@instruction("movmatrix")
def transpose_matrix(op):
    op.need_whole_warp()
    op.need("m8n8")
    op.need("trans")
    write, read = op.destination(op.operands[0], "b32"), op.source(op.operands[1], "b32")

    def run(warp, lanes):
        write(warp, lanes, read(warp).view(np.uint16).reshape(8, 8).T.ravel().view(np.uint32))

    return run


def left_operand(registers, kind):
    """Turns four registers [4, 32] into 16 rows of 32 bytes. Fragments go down, then across."""
    fragments = widen(registers.view(bits_of(kind)), kind).reshape(2, 2, 8, -1)
    return fragments.transpose(1, 2, 0, 3).reshape(16, -1)


def as_accumulators(matrix):
    """Turns a 16xN matrix into [N / 2, 32] registers."""
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, WARP_SIZE)


@instruction("mma")
def multiply(op):
    op.need_whole_warp()
    for qualifier in ("m16n8k16", "row", "col"):
        op.need(qualifier)
    kind = op.types[1]
    known = kind in ("f16", "bf16") and op.types == ["f32", kind, kind, "f32"]
    require(known, Rule.UNKNOWN, op.types)
    writers = [op.destination(register, "f32") for register in op.operands[0]]
    readers = [
        [op.source(register, held) for register in registers]
        for registers, held in zip(op.operands[1:], ("b32", "b32", "f32"), strict=True)
    ]

    def run(warp, lanes):
        a, b, c = (np.array([read(warp) for read in operand]) for operand in readers)
        right = widen(b.view(np.uint16), kind).reshape(2, 8, 8).transpose(0, 2, 1).reshape(16, 8)
        sums = c + as_accumulators(dot(left_operand(a, kind), right))
        for write, values in zip(writers, sums, strict=True):
            write(warp, lanes, values)

    return run
