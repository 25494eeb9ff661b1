"""`tcgen05.mma`: the block-scaled NVFP4 kind, on one block or a pair."""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions.tcgen05 import blocks_of, enter_pipe, group_size
from tests.ptxsim.matrix_descriptor import field, tcgen05_descriptor
from tests.ptxsim.number_formats import E2M1_PAIRS, UE4M3
from tests.ptxsim.tensor_memory import LANES

_ROW_BYTES = 32
_SHAPE_FIELDS = 0x3F << 17 | 0x3 << 27
_E2M1_WITH_UE4M3 = 1 << 7 | 1 << 10


@instruction("tcgen05.mma")
def multiply(op):
    size = group_size(op)
    op.need("kind::mxf4nvf4")
    op.need("block_scale")
    op.need("block16", "scale_vec::4X")
    d, a, b, shape, a_scales, b_scales, accumulates = op.operands
    addresses = [op.scalar_address(operand) for operand in (d, a_scales, b_scales)]
    descriptors = [op.scalar(operand, "b64") for operand in (a, b)]
    shape, accumulates = op.scalar(shape, "b32"), op.scalar(accumulates, "pred")

    def run(warp, lanes):
        lane, blocks = lanes.first, blocks_of(warp, size)
        pipe, known = enter_pipe(warp, lanes, blocks)
        n = _checked_width(shape(warp, lane), size)
        columns = [address(warp, lane) for address in addresses]
        require(max(columns) < 2**16, Rule.ILLEGAL, "an MMA's tensor addresses must have lane 0")
        require(not any(column % 2 for column in columns), Rule.ALIGNMENT, "an odd tensor column")
        a_layout, b_layout = (tcgen05_descriptor(read(warp, lane)) for read in descriptors)
        a_cells = a_layout.k_major(LANES, _ROW_BYTES)
        b_cells = b_layout.k_major(n // size, _ROW_BYTES)
        adds = accumulates(warp, lane)
        for block in blocks:
            memory = block.tensor_memory
            sums, a_region, b_region = (
                memory.region(0, LANES, column, width)
                for column, width in zip(columns, (n, 4, -(-n // 32)), strict=True)
            )
            for cells in (a_cells, b_cells):
                block.shared.note_read(cells, warp.clock, pipe.now, async_proxy=True)
            for region in (a_region, b_region):
                memory.note_read(region, warp, pipe.now, known)
            if adds and not memory.history.writes[sums].all():
                warp.cluster.report(Rule.UNINITIALIZED, f"the accumulator at column {columns[0]}")
            memory.note_write(sums, warp, pipe.now, known)

        def land():
            b_codes = np.concatenate([block.shared.data[b_cells] for block in blocks])
            for block in blocks:
                left = _scaled(block.shared.data[a_cells], block, a_region)
                product = left @ _scaled(b_codes, block, b_region).T
                accumulator = block.tensor_memory.cells.view(np.float32)[sums]
                accumulator[:] = accumulator + product if adds else product

        warp.cluster.defer(land, pipe)

    return run


def _checked_width(word, size):
    m, n = 128 * field(word, 27, 28), 8 * field(word, 17, 22)
    legal = word & ~_SHAPE_FIELDS == _E2M1_WITH_UE4M3 and m == LANES * size
    legal = legal and 0 < n <= 256 and n % (8 * size) == 0
    require(legal, Rule.ILLEGAL, f"the instruction descriptor {word:#x}")
    return n


def _scaled(codes, block, region):
    """Row r has its four scales in lane r % 32 of column r // 32, in every quarter."""
    rows = len(codes)
    quarters = block.tensor_memory.cells[region].reshape(4, 32, -1).transpose(0, 2, 1)
    copies = np.ascontiguousarray(quarters).reshape(4, -1)[:, :rows]
    if (copies != copies[0]).any():
        block.cluster.report(Rule.SCALE_COPIES, f"from column {region[1].start}")
    scales = UE4M3[copies[0].view(np.uint8)].reshape(rows, 4, 1)
    return (E2M1_PAIRS.take(codes, axis=0).reshape(rows, 4, 16) * scales).reshape(rows, 64)
