"""Hopper's warpgroup MMA, with A in registers or shared memory and 16-bit or e4m3 operands.

Each warp computes its own 16 rows at once. Only its reads of shared memory stay in flight.
"""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions.async_copy import commit_group, wait_group
from tests.ptxsim.instructions.warp_matrix import as_accumulators, left_operand
from tests.ptxsim.matrix_descriptor import wgmma_descriptor
from tests.ptxsim.number_formats import bits_of, dot, widen

_QUEUE = "wgmma"


@instruction("wgmma.fence")
def fence(op):
    op.need_whole_warp()
    return lambda warp, lanes: None


@instruction("wgmma.commit_group")
def commit(op):
    op.need_whole_warp()
    return commit_group(_QUEUE)


@instruction("wgmma.wait_group")
def wait(op):
    op.need_whole_warp()
    return wait_group(_QUEUE, int(op.operands[0], 0))


@instruction("wgmma.mma_async")
def multiply(op):
    op.need_whole_warp()
    kind = op.types[-1]
    shape = op.take_matching(r"m64n(\d+)k" + ("32" if kind == "e4m3" else "16"))
    d, a, b, accumulates, *options = op.operands
    plain = options[:2] == ["1", "1"] and set(options[2:]) <= {"0"}
    known = shape and plain and kind in ("f16", "bf16", "e4m3") and op.types == ["f32", kind, kind]
    require(known, Rule.UNKNOWN, "only K-major operands with fp32 sums are modelled")
    sums = [(op.source(register, "f32"), op.destination(register, "f32")) for register in d]
    # Tracking which loads the accumulators depend on would be slow, and would prove nothing more.
    op.source_slots.clear()
    op.result_slots.clear()
    in_registers = isinstance(a, list)
    a = [op.source(register, "b32") for register in a] if in_registers else op.scalar(a, "b64")
    b, accumulates = op.scalar(b, "b64"), op.scalar(accumulates, "pred")

    def from_shared(warp, cells):
        shared = warp.block.shared
        shared.note_read(cells, warp.clock, warp.queue(_QUEUE).now, async_proxy=True)
        return widen(shared.data[cells].view(bits_of(kind)), kind)

    def run(warp, lanes):
        if in_registers:
            warp.shared_loads.feed_wgmma(warp.queue(_QUEUE).now)
            left = left_operand(np.array([read(warp) for read in a]), kind)
        else:
            cells = wgmma_descriptor(a(warp, 0)).k_major(64, 32).reshape(4, 16, 32)
            left = from_shared(warp, cells[warp.index % 4])
        right = from_shared(warp, wgmma_descriptor(b(warp, 0)).k_major(int(shape[1]), 32))
        product = as_accumulators(dot(left, right.T))
        if accumulates(warp, 0):
            product = product + np.array([read(warp) for read, _ in sums])
        for (_, write), values in zip(sums, product, strict=True):
            write(warp, lanes, values)

    return run
