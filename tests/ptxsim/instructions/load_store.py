"""Ordinary loads, stores and atomics."""

import numpy as np

from tests.ptxsim.decoding import RANK_SHIFT, dtype_of, instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.lanes import ALL, WARP_SIZE
from tests.ptxsim.memory import PARAMETER_WINDOW, SHARED_WINDOW, byte_cells

_SPACES = ("global", "param", "shared", "shared::cta", "shared::cluster")
_ORDERS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "cta", "cluster", "gpu")
_CACHING = r"nc|c[agsv]|lu|w[bt]|L[12]::(evict_\w+|no_allocate|\d+B|cache_hint)"


def ignore_caching(op):
    while op.take_matching(_CACHING):
        pass


def read(warp, space, cells):
    space, cells = _resolve(space, cells)
    if space == "global":
        return warp.cluster.grid.memory.read(cells, warp)
    if space == "param":
        parameters = warp.cluster.grid.parameters
        require(cells.min() >= 0 and cells.max() < len(parameters), Rule.BOUNDS, "a parameter")
        return parameters[cells]
    values = np.empty(cells.shape, np.uint8)
    for shared, rows, offsets in _by_block(warp, space, cells):
        shared.note_read(offsets, warp.clock, warp.shared_loads.start())
        values[rows] = shared.data[offsets]
    return values


def write(warp, space, cells, values, atomic=False):
    space, cells = _resolve(space, cells)
    require(space != "param", Rule.ILLEGAL, "a store to a parameter")
    if space == "global":
        warp.cluster.grid.memory.write(cells, values, warp, atomic)
        return
    for shared, rows, offsets in _by_block(warp, space, cells):
        shared.note_write(offsets, warp.clock, warp.agent.now)
        shared.data[offsets] = values[rows]


def _resolve(space, cells):
    if space:
        return space, cells
    first = cells.item(0)
    if first >= PARAMETER_WINDOW:
        return "param", cells - PARAMETER_WINDOW
    if first >= SHARED_WINDOW:
        return "shared::cluster", cells - SHARED_WINDOW
    return "global", cells


def _by_block(warp, space, cells):
    if space != "shared::cluster":
        yield warp.block.shared, slice(None), cells - (warp.block.rank << RANK_SHIFT)
        return
    ranks = cells[:, 0] >> RANK_SHIFT
    for rank in set(ranks.tolist()):
        block = warp.cluster.block_of_rank(rank)
        if block is not warp.block:
            block.visit(warp.agent.now)
        yield block.shared, ranks == rank, cells[ranks == rank] - (rank << RANK_SHIFT)


def _access(op, registers):
    """Decodes an access: its space, its type, its registers, and its size for one lane."""
    ignore_caching(op)
    op.ignore(*_ORDERS)
    count = int((op.take("v2", "v4", "v8") or "v1")[1:])
    registers = registers if isinstance(registers, list) else [registers]
    require(len(registers) == count, Rule.UNKNOWN, "wrong count of registers")
    (kind,) = op.types
    return op.take(*_SPACES), kind, registers, count * dtype_of(kind).itemsize


@instruction("ld")
def load(op):
    space, kind, registers, width = _access(op, op.operands[0])
    writers = [op.destination(register, kind) for register in registers]
    address, dtype = op.address(op.operands[1]), dtype_of(kind)

    def run(warp, lanes):
        cells = byte_cells(address(warp)[lanes.index], width, warp.cluster.report)
        columns = np.zeros((len(writers), WARP_SIZE), dtype)
        columns[:, slice(None) if lanes is ALL else lanes.index] = (
            read(warp, space, cells).view(dtype).T
        )
        for writer, column in zip(writers, columns, strict=True):
            writer(warp, lanes, column)

    return run


@instruction("st")
def store(op):
    space, kind, registers, width = _access(op, op.operands[1])
    readers = [op.source(register, kind) for register in registers]
    address = op.address(op.operands[0])

    def run(warp, lanes):
        cells = byte_cells(address(warp)[lanes.index], width, warp.cluster.report)
        values = np.array([reader(warp) for reader in readers]).T[lanes.index]
        write(warp, space, cells, np.ascontiguousarray(values).view(np.uint8))

    return run


_ATOMICS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "exch": lambda old, new: new,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
}


@instruction("atom", "red")
def atomic(op):
    function = _ATOMICS[op.need(*_ATOMICS)]
    op.ignore(*_ORDERS)
    space = op.need("global", "shared")
    (kind,) = op.types
    dtype = dtype_of(kind)
    result, location, value = op.operands if op.name == "atom" else ("_", *op.operands)
    address, operand = op.address(location), op.source(value, kind)
    write_old = op.destination(result, kind)

    def run(warp, lanes):
        old = np.zeros(WARP_SIZE, dtype)
        for lane in lanes.index:
            cells = byte_cells(address(warp)[[lane]], dtype.itemsize, warp.cluster.report)
            old[lane] = read(warp, space, cells).view(dtype).item()
            new = function(old[[lane]], operand(warp)[[lane]])
            if space == "global":
                write(warp, space, cells, new.view(np.uint8), atomic=True)
            else:
                # An atomic counts as a read, so it conflicts with stores but not with atomics.
                for shared, _, offsets in _by_block(warp, space, cells):
                    shared.data[offsets] = new.view(np.uint8)
        write_old(warp, lanes, old)

    return run


@instruction("createpolicy")
def create_policy(op):
    op.ignore("fractional")
    ignore_caching(op)
    write_policy = op.destination(op.operands[0], "b64")
    return lambda warp, lanes: write_policy(warp, lanes, np.zeros(WARP_SIZE, np.uint64))
