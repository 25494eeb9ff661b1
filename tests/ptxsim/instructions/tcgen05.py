"""tcgen05 apart from the MMA: allocation, loads, stores, copies, commits, waits and fences.

Copies, MMAs and commits of one warp form one queue that finishes in order.
"""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.instructions import load_store
from tests.ptxsim.instructions.mbarrier import find_mbarrier
from tests.ptxsim.lanes import LANE, WARP_SIZE
from tests.ptxsim.machine import Wait
from tests.ptxsim.matrix_descriptor import tcgen05_descriptor
from tests.ptxsim.ordering import PAST, THREAD_FENCED
from tests.ptxsim.tensor_memory import ALL_LANES

_PIPE = "tcgen05.mma or cp"


def group_size(op):
    return int(op.need("cta_group::1", "cta_group::2")[-1])


def blocks_of(warp, size):
    """The blocks on which an instruction with `cta_group::size` acts."""
    first = warp.block.rank - warp.block.rank % size
    return [warp.cluster.block_of_rank(first + index) for index in range(size)]


def enter_pipe(warp, lanes, blocks):
    """Adds an operation to the warp's queue. Returns the queue, and the operation's clock row."""
    require(len(lanes.index) == 1, Rule.ILLEGAL, f"issued by {len(lanes.index)} threads, not one")
    pipe = warp.queue(_PIPE)
    pipe.now += 1
    known = warp.clock[PAST].copy()
    known[pipe.number] = warp.tensor_view[pipe.number] = pipe.now
    for block in blocks:
        block.visit(pipe.now)
    return pipe, known


def _uniform(values):
    require((values == values[0]).all(), Rule.ILLEGAL, "lanes disagree on a tensor-memory operand")
    return values.item(0)


def _with_peer(warp, size, name, action):
    """Runs `action` once the peer block's warp has arrived too. This orders no memory access."""
    if size == 1:
        return action()
    pair = blocks_of(warp, size)[0].rank
    meeting = warp.cluster.pair_meetings[pair, name].arrive(warp, warp.clock, lambda: 2)
    return Wait(meeting.ready, action)


@instruction("tcgen05.alloc")
def allocate(op):
    size = group_size(op)
    op.need_whole_warp()
    space = op.take("shared::cta")
    address, columns = op.address(op.operands[0]), op.source(op.operands[1], "u32")

    def run(warp, lanes):
        def action():
            base = warp.block.tensor_memory.allocate(_uniform(columns(warp)))
            cells = _uniform(address(warp)) + np.arange(4)[None]
            load_store.write(warp, space, cells, np.array([[base]], np.uint32).view(np.uint8))

        return _with_peer(warp, size, "alloc", action)

    return run


@instruction("tcgen05.dealloc")
def free(op):
    size = group_size(op)
    op.need_whole_warp()
    operands = [op.source(operand, "u32") for operand in op.operands]

    def run(warp, lanes):
        base, columns = (_uniform(operand(warp)) for operand in operands)

        def action():
            for block in blocks_of(warp, size):
                block.tensor_memory.check_idle(base, columns, warp)
            warp.block.tensor_memory.free(base, columns)

        return _with_peer(warp, size, "dealloc", action)

    return run


@instruction("tcgen05.relinquish_alloc_permit")
def relinquish(op):
    group_size(op)
    op.need_whole_warp()

    def run(warp, lanes):
        warp.block.tensor_memory.may_allocate = False

    return run


def _fragment(op, registers):
    """A function from a warp to the regions touched, and each register's lanes and columns."""
    op.need_whole_warp()
    shape = op.need("32x32b", "16x256b", "16x128b", "16x64b", "16x32bx2")
    repeats = int(op.need(*(f"x{2**power}" for power in range(8)))[1:])
    i, t = np.arange(len(registers))[:, None], LANE
    split = int(op.operands[1 if op.name.endswith("st") else 2], 0) if shape == "16x32bx2" else 0
    per_repeat, lane, column = {
        "32x32b": (1, t, i),
        "16x32bx2": (1, t % 16, i + t // 16 * split),
        "16x64b": (1, t // 4 + t % 2 * 8, 2 * i + t // 2 % 2),
        "16x128b": (2, t // 4 + i % 2 * 8, i // 2 * 4 + t % 4),
        "16x256b": (4, t // 4 + i // 2 % 2 * 8, i // 4 * 8 + t % 4 * 2 + i % 2),
    }[shape]
    require(len(registers) == per_repeat * repeats, Rule.UNKNOWN, "wrong count of registers")
    height = lane.max() + 1
    spans = [(0, repeats), (split, repeats)] if shape == "16x32bx2" else [(0, column.max() + 1)]
    address = op.address(op.operands[0 if op.name.endswith("st") else 1])

    def locate(warp):
        first, start = divmod(_uniform(address(warp)), 2**16)
        own = warp.index % 4 * WARP_SIZE
        if first not in (own, own + WARP_SIZE - height):
            warp.cluster.report(Rule.TMEM_LANES, f"{warp.name} names lane {first}")
        first = own + first % WARP_SIZE
        memory, lanes = warp.block.tensor_memory, slice(first, first + height)
        regions = [memory.region(lanes, start + offset, width) for offset, width in spans]
        return regions, (first + lane, start + column)

    return locate


@instruction("tcgen05.ld")
def load(op):
    locate = _fragment(op, op.operands[0])
    writers = [op.destination(register, "b32") for register in op.operands[0]]

    def run(warp, lanes):
        memory, (regions, places) = warp.block.tensor_memory, locate(warp)
        for region in regions:
            memory.note_read(region, warp, warp.queue(op.name).now, warp.clock[PAST])
        for write, values in zip(writers, memory.cells[places].copy(), strict=True):
            write(warp, lanes, values)

    return run


@instruction("tcgen05.st")
def store(op):
    locate = _fragment(op, op.operands[-1])
    readers = [op.source(register, "b32") for register in op.operands[-1]]

    def run(warp, lanes):
        memory, (regions, places) = warp.block.tensor_memory, locate(warp)
        for region in regions:
            memory.note_write(region, warp, warp.queue(op.name).now, warp.clock[PAST])
        memory.cells[places] = [read(warp) for read in readers]

    return run


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(op):
    op.need_whole_warp()

    def run(warp, lanes):
        queue = warp.queue(op.name.replace("wait::", ""))
        warp.learn(queue.now)
        warp.tensor_view[queue.number] = queue.now
        queue.now += 1

    return run


@instruction("tcgen05.fence::before_thread_sync")
def fence_before(op):
    """After this fence, even a relaxed arrival orders the warp's finished loads and stores."""

    def run(warp, lanes):
        for number in (warp.queue(name).number for name in ("tcgen05.ld", "tcgen05.st")):
            finished = warp.clock[PAST, number]
            warp.clock[THREAD_FENCED, number] = finished
            warp.relaxed_clock[[PAST, THREAD_FENCED], number] = finished

    return run


@instruction("tcgen05.fence::after_thread_sync")
def fence_after(op):
    def run(warp, lanes):
        np.maximum(warp.tensor_view, warp.clock[THREAD_FENCED], out=warp.tensor_view)

    return run


@instruction("tcgen05.cp")
def copy_scales(op):
    size = group_size(op)
    op.need("32x128b")
    op.need("warpx4")
    address, descriptor = op.scalar_address(op.operands[0]), op.scalar(op.operands[1], "b64")

    def run(warp, lanes):
        blocks = blocks_of(warp, size)
        pipe, known = enter_pipe(warp, lanes, blocks)
        column = address(warp, lanes.first)
        require(column < 2**16 and column % 4 == 0, Rule.ALIGNMENT, f"a copy to {column:#x}")
        cells = tcgen05_descriptor(descriptor(warp, lanes.first)).k_major(WARP_SIZE, 16)
        for block in blocks:
            region = block.tensor_memory.region(ALL_LANES, column, 4)
            block.shared.note_read(cells, warp.clock, pipe.now, async_proxy=True)
            block.tensor_memory.note_write(region, warp, pipe.now, known)

        def land():
            for block in blocks:
                rows = block.shared.data[cells].view(np.uint32)
                block.tensor_memory.cells[region] = np.tile(rows, (4, 1))

        warp.cluster.defer(land, pipe)

    return run


@instruction("tcgen05.commit")
def commit(op):
    group_size(op)
    op.need("mbarrier::arrive::one")
    op.take("shared::cluster")
    address = op.scalar_address(op.operands[0])
    mask = op.take("multicast::cluster") and op.scalar(op.operands[1], "b16")

    def run(warp, lanes):
        block, offset = warp.cluster.locate(address(warp, lanes.first))
        blocks = warp.cluster.blocks_in(mask(warp, lanes.first)) if mask else [block]
        pipe, _ = enter_pipe(warp, lanes, blocks)
        barriers = [find_mbarrier(warp, block, offset) for block in blocks]
        clock = warp.release()
        clock[[PAST, THREAD_FENCED], pipe.number] = pipe.now

        def land():
            for barrier in barriers:
                barrier.arrive(clock)

        warp.cluster.defer(land, pipe)

    return run
