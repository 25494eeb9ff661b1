"""Barriers in shared memory that count arrivals and bytes."""

import numpy as np

from tests.ptxsim.decoding import instruction
from tests.ptxsim.faults import Rule, require
from tests.ptxsim.lanes import WARP_SIZE
from tests.ptxsim.machine import Wait
from tests.ptxsim.ordering import PAST, Agent, join, new_clock

_COUNT_LIMIT = 2**20
_TRUE, _FALSE = np.full(WARP_SIZE, True), np.full(WARP_SIZE, False)


class Mbarrier:
    def __init__(self, block, offset):
        self.block = block
        self.agent = Agent(block.cluster.agents, f"a copy that signals {block.rank}:{offset}")
        self.cells = np.arange(offset, offset + 8)
        self.valid = False

    def initialize(self, count, warp):
        require(0 < count < _COUNT_LIMIT, Rule.ILLEGAL, f"an mbarrier of {count} arrivals")
        self.block.shared.note_write(self.cells, warp.clock, warp.agent.now)
        self.valid, self.initialized_at = True, warp.agent.now
        self.expected = self.pending = count
        self.phase = self.bytes = 0
        self.gathered, self.released = new_clock(), new_clock()

    def arrive(self, clock, count=1):
        require(count <= self.pending, Rule.ILLEGAL, "more arrivals than the mbarrier expects")
        join(self.gathered, clock)
        self.pending -= count
        self._settle()

    def add_bytes(self, count):
        """`count` is positive for bytes to expect, and negative for bytes that have arrived."""
        self.bytes += count
        require(abs(self.bytes) < _COUNT_LIMIT, Rule.ILLEGAL, "an mbarrier's byte count overflows")
        self._settle()

    def _settle(self):
        if self.pending == 0 and self.bytes == 0:
            self.gathered[PAST, self.agent.number] = self.agent.now
            self.released = self.gathered.copy()
            self.agent.now += 1
            self.phase += 1
            self.pending = self.expected


def find_mbarrier(warp, block, offset):
    """The barrier at that place, whose initialization `warp` must have waited for."""
    barrier = block.mbarriers.get(offset)
    intact = barrier and barrier.valid
    intact = intact and block.shared.history.writes[offset] == barrier.initialized_at
    require(intact, Rule.UNINITIALIZED, f"no mbarrier at {block.rank}:{offset}")
    if not warp.knows(barrier.initialized_at):
        warp.cluster.report(Rule.MISSING_WAIT, f"the mbarrier at {block.rank}:{offset} is too new")
    return barrier


def _locator(op, operand, arrives=False):
    """A function from a warp and a lane to a block and an offset."""
    may_be_remote = op.take("shared", "shared::cta", "shared::cluster") in ("shared::cluster", None)
    op.ignore("cta", "cluster", "release", "acquire")
    address = op.scalar_address(operand)

    def locate(warp, lane):
        block, offset = warp.cluster.locate(address(warp, lane))
        require(offset % 8 == 0, Rule.ALIGNMENT, f"an mbarrier at {offset}")
        if block is not warp.block:
            require(may_be_remote, Rule.ILLEGAL, "another block's mbarrier")
            # An arrival is also known to be over once the phase that counts it has ended.
            phase = [find_mbarrier(warp, block, offset).agent.now] if arrives else []
            block.visit(warp.agent.now, *phase)
        return block, offset

    return locate


@instruction("mbarrier.init")
def initialize(op):
    locate, count = _locator(op, op.operands[0]), op.scalar(op.operands[1], "u32")

    def run(warp, lanes):
        for lane in lanes.index:
            block, offset = locate(warp, lane)
            if offset not in block.mbarriers:
                block.mbarriers[offset] = Mbarrier(block, offset)
            block.mbarriers[offset].initialize(count(warp, lane), warp)

    return run


@instruction("mbarrier.inval")
def invalidate(op):
    locate = _locator(op, op.operands[0])

    def run(warp, lanes):
        for lane in lanes.index:
            find_mbarrier(warp, *locate(warp, lane)).valid = False

    return run


@instruction("mbarrier.arrive")
def arrive(op):
    expects, relaxed = op.take("expect_tx"), op.take("relaxed")
    _, location, *rest = op.operands  # Only waits that are not modelled use the state operand.
    locate = _locator(op, location, arrives=True)
    amount = op.scalar(rest[0] if rest else "1", "u32")

    def run(warp, lanes):
        barriers = [find_mbarrier(warp, *locate(warp, lane)) for lane in lanes.index]
        clock = warp.relaxed_clock if relaxed else warp.release()
        for lane, barrier in zip(lanes.index, barriers, strict=True):
            if expects:
                barrier.add_bytes(amount(warp, lane))
            barrier.arrive(clock, 1 if expects else amount(warp, lane))

    return run


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def poll(op):
    """The first poll of an unfinished phase fails, as it may on hardware. The second blocks."""
    op.need("parity")
    write = op.destination(op.operands[0], "pred")
    address, parity = op.address(op.operands[1]), op.source(op.operands[2], "u32")
    op.ignore("shared", "shared::cta", "cta", "cluster", "acquire")

    def run(warp, lanes):
        wanted = set(
            zip(
                address(warp)[lanes.index].tolist(), parity(warp)[lanes.index].tolist(), strict=True
            )
        )
        require(len(wanted) == 1, Rule.UNKNOWN, "lanes that wait for different phases")
        ((location, phase),) = wanted
        block, offset = warp.cluster.locate(location)
        require(block is warp.block and phase < 2, Rule.ILLEGAL, "a remote wait, or a bad parity")
        barrier = find_mbarrier(warp, block, offset)

        def ready():
            return barrier.phase % 2 != phase

        def finish():
            warp.failed_poll = None
            join(warp.clock, barrier.released)
            write(warp, lanes, _TRUE)

        if ready():
            return finish()
        if warp.failed_poll is run:
            return Wait(ready, finish)
        warp.failed_poll = run
        return write(warp, lanes, _FALSE)

    return run
