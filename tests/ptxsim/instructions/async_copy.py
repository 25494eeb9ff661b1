"""Asynchronous copies: `cp.async`, `st.async`, linear bulk copies, and TMA through a tensor map."""

import functools

import numpy as np

from tests.ptxsim.decoding import RANK_SHIFT, instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions import load_store
from tests.ptxsim.instructions.mbarrier import find_mbarrier
from tests.ptxsim.machine import Wait
from tests.ptxsim.memory import PARAMETER_WINDOW, byte_cells, swizzled
from tests.ptxsim.ordering import PAST, TIME_BITS
from tests.ptxsim.tensor_map import MAP_BYTES, decode_map

_SHARED = ("shared", "shared::cta", "shared::cluster")


def commit_group(queue_name):
    def run(warp, lanes):
        warp.queue(queue_name).now += 1

    return run


def wait_group(queue_name, allowed):
    """Waits until at most `allowed` committed groups are unfinished. Each group has one stamp."""

    def run(warp, lanes):
        queue = warp.queue(queue_name)
        newest = queue.now - 1 - allowed
        pending = warp.cluster.pending

        def finish():
            if newest > queue.number << TIME_BITS:
                warp.learn(newest)
            warp.shared_loads.finish_wgmmas()

        return Wait(lambda: queue not in pending or pending[queue][0].stamp > newest, finish)

    return run


def defer_in_group(warp, queue, work):
    work.stamp = queue.now
    warp.cluster.defer(work, queue)


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit_copies(op):
    return commit_group(op.name.rpartition(".")[0])


@instruction("cp.async.wait_group", "cp.async.bulk.wait_group")
def wait_for_copies(op):
    op.ignore("read")
    return wait_group(op.name.rpartition(".")[0], int(op.operands[0], 0))


def _source_size(op, width):
    """The last operand may be a number of bytes, or a predicate that asks for none."""
    operand = op.operands[3 if len(op.operands) > 3 else 2]
    if getattr(op.scope.find(operand), "bits", None) != 1:
        return op.source(operand, "u32")
    ignores_source = op.source(operand, "pred")
    return lambda warp: np.where(ignores_source(warp), 0, width)


@instruction("cp.async")
def copy_per_thread(op):
    load_store.ignore_caching(op)
    op.need("shared", "shared::cta")
    op.need("global")
    destination, source = map(op.address, op.operands[:2])
    width = int(op.operands[2], 0)
    source_bytes = _source_size(op, width)

    def run(warp, lanes):
        report, shared, queue = warp.cluster.report, warp.block.shared, warp.queue("cp.async")
        # Unlike a bulk copy, this one needs a proxy fence before an MMA or TMA reads it.
        warp.cluster.uses_generic_proxy[queue.number] = True
        local = destination(warp)[lanes.index] - (warp.block.rank << RANK_SHIFT)
        cells = byte_cells(local, width, report)
        shared.note_write(cells, warp.clock, queue.now)
        wanted = np.arange(width) < source_bytes(warp)[lanes.index, None]
        values = np.zeros(cells.shape, np.uint8)
        if wanted.any():
            origin = byte_cells(source(warp)[lanes.index] * wanted[:, 0], width, report)
            values[wanted] = warp.cluster.grid.memory.read(origin[wanted], warp)

        def land():
            shared.data[cells] = values

        defer_in_group(warp, queue, land)

    return run


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(op):
    """Unlike hardware, this also commits a group, so a later `wait_group` may cover too much."""
    op.need("noinc")
    op.need("shared", "shared::cta")
    address = op.scalar_address(op.operands[0])

    def run(warp, lanes):
        queue, clock = warp.queue("cp.async"), warp.release()
        clock[PAST, queue.number] = queue.now
        for lane in lanes.index:
            barrier = find_mbarrier(warp, *warp.cluster.locate(address(warp, lane)))
            defer_in_group(warp, queue, functools.partial(barrier.arrive, clock))
        queue.now += 1

    return run


@instruction("fence.proxy.tensormap::generic")
def tensor_map_fence(op):
    op.need("cta", "cluster", "gpu", "sys")
    if op.need("acquire", "release") == "release":
        return lambda warp, lanes: None
    address = op.address(op.operands[0])
    return lambda warp, lanes: warp.block.acquired_maps.update(address(warp)[lanes.index].tolist())


def _box_reader(op, operand):
    """A function from a warp and a lane to a tensor map and the box's addresses in it."""
    rank = int(op.need("1d", "2d", "3d", "4d", "5d")[0])
    op.ignore("tile")
    require(len(operand.coordinates) == rank, Rule.UNKNOWN, "wrong count of coordinates")
    address = op.scalar_address(operand)
    coordinates = [op.scalar(name, "s32") for name in operand.coordinates]

    def read(warp, lane):
        location = address(warp, lane)
        require(location % 64 == 0, Rule.ALIGNMENT, f"a tensor map at {location:#x}")
        if location < PARAMETER_WINDOW and location not in warp.block.acquired_maps:
            warp.cluster.report(Rule.PROXY_FENCE, "a tensor map in global memory is not acquired")
        layout = decode_map(load_store.read(warp, None, location + np.arange(MAP_BYTES)).tobytes())
        return layout, *layout.cover([coordinate(warp, lane) for coordinate in coordinates])

    return read


def _box_cells(warp, offset, layout):
    if offset % max(128, 8 * layout.swizzle):
        warp.cluster.report(Rule.ALIGNMENT, f"a box with swizzle {layout.swizzle} at {offset}")
    return swizzled(offset + np.arange(layout.box_bytes), layout.swizzle)


def _loader(op, operands):
    """Decodes a bulk load's destination and mbarrier. Returns a function that starts the load."""
    op.need(*_SHARED)
    op.need("global")
    op.need("mbarrier::complete_tx::bytes")
    load_store.ignore_caching(op)
    for_pair = op.take("cta_group::1", "cta_group::2") == "cta_group::2"
    signal = op.scalar_address(operands[0])
    mask = op.take("multicast::cluster") and op.scalar(operands[1], "b16")

    def start(warp, lane, block, cells, values):
        cluster = warp.cluster
        owner, offset = cluster.locate(signal(warp, lane))
        for target in cluster.blocks_in(mask(warp, lane)) if mask else [block]:
            if mask:
                rank = target.rank & ~1 | owner.rank & 1 if for_pair else target.rank
            else:
                rank = owner.rank
                near = rank >> for_pair == target.rank >> for_pair
                require(near, Rule.ILLEGAL, "the mbarrier is not with the copy's destination")
            barrier = find_mbarrier(warp, cluster.block_of_rank(rank), offset)
            target.shared.note_write(cells, warp.clock, barrier.agent.in_flight, async_proxy=True)
            cluster.defer(_landing(target, cells, values, barrier))

    return start


def _landing(block, cells, values, barrier):
    def land():
        block.visit(barrier.agent.now)
        barrier.block.visit(barrier.agent.now)
        block.shared.data[cells] = values
        block.shared.history.writes[cells] = barrier.agent.now
        barrier.add_bytes(-len(values))

    return land


@instruction("st.async")
def store_remotely(op):
    op.ignore("weak")
    for qualifier in ("shared::cluster", "mbarrier::complete_tx::bytes", "v4"):
        op.need(qualifier)
    address, signal = op.address(op.operands[0]), op.scalar_address(op.operands[2])
    readers = [op.source(register, op.types[0]) for register in op.operands[1]]

    def run(warp, lanes):
        cluster = warp.cluster
        block, offset = cluster.locate(signal(warp, lanes.index[0]))
        require(block is not warp.block, Rule.UNKNOWN, "st.async to the warp's own block")
        local = address(warp)[lanes.index] - (block.rank << RANK_SHIFT)
        require((local >> RANK_SHIFT == 0).all(), Rule.ILLEGAL, "the mbarrier is in another block")
        cells = byte_cells(local, 16, cluster.report).ravel()
        values = np.array([read(warp) for read in readers]).T[lanes.index].ravel().view(np.uint8)
        barrier = find_mbarrier(warp, block, offset)
        block.shared.note_write(cells, warp.clock, barrier.agent.in_flight)
        cluster.defer(_landing(block, cells, values, barrier))

    return run


@instruction("cp.async.bulk")
def load_linear(op):
    destination, source = map(op.scalar_address, op.operands[:2])
    size, start = op.scalar(op.operands[2], "u32"), _loader(op, op.operands[3:])

    def run(warp, lanes):
        for lane in lanes.index:
            block, offset = warp.cluster.locate(destination(warp, lane))
            origin, count = source(warp, lane), size(warp, lane)
            require((offset | origin | count) % 16 == 0, Rule.ALIGNMENT, "a bulk copy")
            require(count, Rule.ILLEGAL, "a bulk copy of nothing")
            values = warp.cluster.grid.memory.read(origin + np.arange(count), warp)
            start(warp, lane, block, offset + np.arange(count), values)

    return run


@instruction("cp.async.bulk.tensor")
def copy_box(op):
    if op.take("bulk_group"):
        return _store_box(op)
    destination, box = op.scalar_address(op.operands[0]), _box_reader(op, op.operands[1])
    start = _loader(op, op.operands[2:])

    def run(warp, lanes):
        for lane in lanes.index:
            layout, addresses, inside = box(warp, lane)
            values = np.zeros(layout.box_bytes, np.uint8)
            if inside.any():
                values[inside] = warp.cluster.grid.memory.read(addresses[inside], warp)
            block, offset = warp.cluster.locate(destination(warp, lane))
            start(warp, lane, block, _box_cells(warp, offset, layout), values)

    return run


def _store_box(op):
    op.need("global")
    op.need("shared::cta")
    load_store.ignore_caching(op)
    box, source = _box_reader(op, op.operands[0]), op.scalar_address(op.operands[1])

    def start(warp, lane):
        layout, addresses, inside = box(warp, lane)
        block, offset = warp.cluster.locate(source(warp, lane))
        cells, queue = _box_cells(warp, offset, layout), warp.queue("cp.async.bulk")
        block.shared.note_read(cells, warp.clock, queue.now, async_proxy=True)
        block.visit(queue.now)

        def land():
            if inside.any():
                values = block.shared.data[cells[inside]]
                warp.cluster.grid.memory.write(addresses[inside], values, warp)

        defer_in_group(warp, queue, land)

    def run(warp, lanes):
        for lane in lanes.index:
            start(warp, lane)

    return run
