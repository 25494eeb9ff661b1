"""`tcgen05.mma`: the block-scaled NVFP4 kind on one block or a pair, and the 16-bit kind on one."""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions.tcgen05 import blocks_of, enter_pipe, group_size
from tests.ptxsim.matrix_descriptor import field, tcgen05_descriptor
from tests.ptxsim.number_formats import E2M1_PAIRS, UE4M3, dot, widen
from tests.ptxsim.parser import Address
from tests.ptxsim.tensor_memory import ALL_LANES, LANES

_ROW_BYTES = 32


@instruction("tcgen05.mma")
def multiply(op):
    return _nvfp4(op) if op.need("kind::mxf4nvf4", "kind::f16") != "kind::f16" else _sixteen_bit(op)


def _note_sums(block, region, adds, warp, pipe, known):
    memory = block.tensor_memory
    if adds and not memory.history.writes[region].all():
        warp.cluster.report(Rule.UNINITIALIZED, f"the accumulator at column {region[1].start}")
    memory.note_write(region, warp, pipe.now, known)


def _accumulate(block, region, adds, product):
    sums = block.tensor_memory.cells.view(np.float32)
    sums[region] = sums[region] + product if adds else product


def _nvfp4(op):
    size = group_size(op)
    op.need("block_scale")
    op.need("block16", "scale_vec::4X")
    usage = op.take_matching("collector::a::(fill|use|lastuse|discard)")
    d, a, b, shape, a_scales, b_scales, accumulates = op.operands
    addresses = [op.scalar_address(operand) for operand in (d, a_scales, b_scales)]
    descriptors = [op.scalar(operand, "b64") for operand in (a, b)]
    shape, accumulates = op.scalar(shape, "b32"), op.scalar(accumulates, "pred")

    def run(warp, lanes):
        lane, blocks = lanes.first, blocks_of(warp, size)
        pipe, known = enter_pipe(warp, lanes, blocks)
        n, adds = _nvfp4_width(shape(warp, lane), size), accumulates(warp, lane)
        d_column, a_column, b_column = columns = [address(warp, lane) for address in addresses]
        require(max(columns) < 2**16, Rule.ILLEGAL, "an MMA's tensor addresses must have lane 0")
        require(not any(column % 2 for column in columns), Rule.ALIGNMENT, "an odd tensor column")
        _collect(warp, usage[1] if usage else "discard", (descriptors[0](warp, lane), a_column))
        a_layout, b_layout = (tcgen05_descriptor(read(warp, lane)) for read in descriptors)
        a_cells = a_layout.k_major(LANES, _ROW_BYTES)
        b_cells = b_layout.k_major(n // size, _ROW_BYTES)
        b_lanes = ALL_LANES if n >= 32 else _first_of_each_quarter(n)
        for block in blocks:
            memory = block.tensor_memory
            sums = memory.region(ALL_LANES, d_column, n)
            a_region = memory.region(ALL_LANES, a_column, 4)
            b_region = memory.region(b_lanes, b_column, -(-n // 32))
            for cells, region in ((a_cells, a_region), (b_cells, b_region)):
                block.shared.note_read(cells, warp.clock, pipe.now, async_proxy=True)
                memory.note_read(region, warp, pipe.now, known)
            _note_sums(block, sums, adds, warp, pipe, known)

        def land():
            b_codes = np.concatenate([block.shared.data[b_cells] for block in blocks])
            for block in blocks:
                left = _scaled(block.shared.data[a_cells], block, a_region)
                _accumulate(block, sums, adds, dot(left, _scaled(b_codes, block, b_region).T))

        warp.cluster.defer(land, pipe)

    return run


def _collect(warp, usage, a):
    """Hardware may take A from the collector or load it again, so the two must be the same."""
    if usage in ("use", "lastuse"):
        require(warp.collected_a == a, Rule.ILLEGAL, "the collector does not hold this operand A")
    warp.collected_a = a if usage in ("fill", "use") else None


def _nvfp4_width(word, size):
    shape_fields, e2m1_with_ue4m3 = 0x3F << 17 | 0x3 << 27, 1 << 7 | 1 << 10
    m, n = 128 * field(word, 27, 28), 8 * field(word, 17, 22)
    legal = word & ~shape_fields == e2m1_with_ue4m3 and m == LANES * size
    legal = legal and 0 < n <= 256 and n % (8 * size) == 0
    require(legal, Rule.ILLEGAL, f"the instruction descriptor {word:#x}")
    return n


def _first_of_each_quarter(count):
    return np.flatnonzero(np.arange(LANES) % 32 < count)


def _scaled(codes, block, region):
    """Row r has its four scales in lane r % 32 of column r // 32, in every quarter."""
    rows, cells = len(codes), block.tensor_memory.cells[region]
    quarters = cells.reshape(4, len(cells) // 4, -1).transpose(0, 2, 1)
    copies = np.ascontiguousarray(quarters).reshape(4, -1)[:, :rows]
    if (copies != copies[0]).any():
        block.cluster.report(Rule.SCALE_COPIES, f"from column {region[1].start}")
    scales = UE4M3[copies[0].view(np.uint8)].reshape(rows, 4, 1)
    return (E2M1_PAIRS.take(codes, axis=0).reshape(rows, 4, 16) * scales).reshape(rows, 64)


def _sixteen_bit(op):
    """Operand A may be in tensor memory, where each quarter of the lanes holds 16 of 64 rows."""
    op.need("cta_group::1")
    d, a, b, shape, accumulates = op.operands
    a_is_in_tensor_memory = isinstance(a, Address)
    a = op.scalar_address(a) if a_is_in_tensor_memory else op.scalar(a, "b64")
    d, b = op.scalar_address(d), op.scalar(b, "b64")
    shape, accumulates = op.scalar(shape, "b32"), op.scalar(accumulates, "pred")

    def run(warp, lanes):
        lane, block, memory = lanes.first, warp.block, warp.block.tensor_memory
        pipe, known = enter_pipe(warp, lanes, [block])
        m, n, kind = _sixteen_bit_shape(shape(warp, lane))
        adds = accumulates(warp, lane)
        first_lane, column = divmod(d(warp, lane), 2**16)
        require(first_lane in (0, (LANES - m) // 4), Rule.ILLEGAL, f"sums from lane {first_lane}")
        rows = ALL_LANES if m == LANES else _first_of_each_quarter(16) + first_lane
        sums = memory.region(rows, column, n)

        def in_shared(descriptor, count):
            cells = tcgen05_descriptor(descriptor).k_major(count, _ROW_BYTES)
            block.shared.note_read(cells, warp.clock, pipe.now, async_proxy=True)
            return block.shared.data, cells

        operands = [None, in_shared(b(warp, lane), n)]
        if a_is_in_tensor_memory:
            a_lane, a_column = divmod(a(warp, lane), 2**16)
            require(a_lane == first_lane, Rule.ILLEGAL, "A and the sums start in different lanes")
            operands[0] = memory.cells, memory.region(rows, a_column, _ROW_BYTES // 4)
            memory.note_read(operands[0][1], warp, pipe.now, known)
        else:
            operands[0] = in_shared(a(warp, lane), m)
        _note_sums(block, sums, adds, warp, pipe, known)

        def land():
            left, right = (widen(data[at].copy().view(np.uint16), kind) for data, at in operands)
            _accumulate(block, sums, adds, dot(left, right.T))

        warp.cluster.defer(land, pipe)

    return run


def _sixteen_bit_shape(word):
    """Only K-major operands and fp32 sums are modelled."""
    shape_fields, fp32_sums, both_bf16 = 0x3F << 17 | 0x1F << 24, 1 << 4, 1 << 7 | 1 << 10
    kind = {fp32_sums: "f16", fp32_sums | both_bf16: "bf16"}.get(word & ~shape_fields)
    require(kind, Rule.UNKNOWN, f"the instruction descriptor {word:#x}")
    m, n = 16 * field(word, 24, 28), 8 * field(word, 17, 22)
    require(m in (64, 128) and 0 < n <= 256 and n % (m // 8) == 0, Rule.ILLEGAL, f"an {m}x{n} MMA")
    return m, n, kind
