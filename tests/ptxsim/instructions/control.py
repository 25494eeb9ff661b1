"""Branches, barriers, fences, and what the lanes of a warp do together."""

import numpy as np

from tests.ptxsim.decoding import EXIT, instruction
from tests.ptxsim.faults import Fault, Rule, require
from tests.ptxsim.lanes import LANE, WARP_SIZE, bits_of
from tests.ptxsim.ordering import PAST, PROXY_FENCED


def nothing(warp, lanes):
    return None


@instruction("bra")
def branch(op):
    op.ignore("uni")
    op.target = op.scope.find(op.operands[0])
    require(isinstance(op.target, int), Rule.UNKNOWN, f"the label {op.operands[0]}")


@instruction("ret", "exit")
def leave(op):
    op.target = EXIT


@instruction("trap")
def trap(op):
    def run(warp, lanes):
        raise Fault(Rule.TRAP, "the kernel gave up")

    return run


@instruction("bar", "barrier")
def block_barrier(op):
    op.ignore("cta")
    is_aligned = op.take("aligned") or op.name == "bar"
    waits = op.need("sync", "arrive") == "sync"
    op.converge()
    number, *threads = (op.scalar(operand, "u32") for operand in op.operands)

    def run(warp, lanes):
        block, name = warp.block, number(warp, lanes.first)
        count = threads[0](warp, lanes.first) if threads else 0
        require(name < 16 and count % WARP_SIZE == 0, Rule.ILLEGAL, f"barrier {name} of {count}")
        barrier = block.barriers[name]
        if waits and is_aligned:
            barrier.aligned_at = barrier.aligned_at or op
            require(barrier.aligned_at is op, Rule.ILLEGAL, f"two bar.sync meet at barrier {name}")
        wait = barrier.arrive(warp, warp.release(), lambda: count // WARP_SIZE or block.running)
        return wait if waits else None

    return run


@instruction("bar.warp.sync")
def warp_barrier(op):
    op.converge(op.operands[0])
    return nothing


@instruction("barrier.cluster.arrive")
def cluster_arrive(op):
    op.ignore("release", "aligned")
    relaxed = op.take("relaxed")
    op.converge()

    def run(warp, lanes):
        require(warp.cluster_wait is None, Rule.ILLEGAL, "a second arrival with no wait between")
        blocks = warp.cluster.blocks
        clock = warp.relaxed_clock if relaxed else warp.release()
        warp.cluster_wait = warp.cluster.barrier.arrive(
            warp, clock, lambda: sum(block.running for block in blocks)
        )

    return run


@instruction("barrier.cluster.wait")
def cluster_wait(op):
    op.ignore("acquire", "aligned")
    op.converge()

    def run(warp, lanes):
        wait, warp.cluster_wait = warp.cluster_wait, None
        require(wait, Rule.DEADLOCK, "a wait at the cluster barrier with no arrival")
        return wait

    return run


@instruction("fence.proxy.async")
def proxy_fence(op):
    only_global = op.take("shared::cta", "shared::cluster", "global") == "global"

    def run(warp, lanes):
        warp.clock[PROXY_FENCED] = warp.release()[PAST]

    return nothing if only_global else run


@instruction("fence", "membar")
def memory_fence(op):
    op.ignore("mbarrier_init", "release", "acquire", "acq_rel", "sc", "sync_restrict::shared::cta")
    op.need("cta", "cluster", "gpu", "gl", "sys")

    def run(warp, lanes):
        warp.relaxed_clock = warp.release()

    return run


@instruction("griddepcontrol.wait")
def wait_for_earlier_grids(op):
    def run(warp, lanes):
        warp.learn(warp.cluster.earlier_grids.now)
        warp.cluster.grid.memory.footprint.has_waited = True

    return run


@instruction("griddepcontrol.launch_dependents")
def let_the_next_grid_start(op):
    def run(warp, lanes):
        if warp.runs_early:
            warp.cluster.grid.memory.footprint.triggers_before_waiting = True
            warp.cluster.report(Rule.EARLY_TRIGGER, "it triggers before griddepcontrol.wait")

    return run


@instruction("prefetch", "cp.async.bulk.prefetch", "setmaxnreg", "nanosleep")
def hint(op):
    op.ignore("tensor", "2d", "3d", "4d")
    op.ignore("tensormap", "param", "global", "L1", "L2", "inc", "dec", "sync", "aligned")
    return nothing


@instruction("activemask")
def active_mask(op):
    """The lanes that are here together. Hardware may split them further."""
    write = op.destination(op.operands[0], "b32")
    return lambda warp, lanes: write(warp, lanes, np.full(WARP_SIZE, lanes.bits, np.uint32))


@instruction("elect.sync")
def elect(op):
    results, mask = op.operands
    op.converge(mask)
    write_lane, write_flag = map(op.destination, results.split("|"), ("b32", "pred"))

    def run(warp, lanes):
        write_lane(warp, lanes, np.full(WARP_SIZE, lanes.first, np.uint32))
        write_flag(warp, lanes, np.equal(LANE, lanes.first))

    return run


@instruction("shfl.sync")
def shuffle(op):
    mode = op.need("idx", "up", "down", "bfly")
    results, *sources, mask = op.operands
    op.converge(mask)
    value, selector, bounds = (op.source(source, "b32") for source in sources)
    result, _, flag = results.partition("|")
    write, write_flag = op.destination(result, "b32"), op.destination(flag or "_", "pred")

    def run(warp, lanes):
        b, c = selector(warp) & 31, bounds(warp)
        segment = c >> 8 & 31
        limit = LANE & segment | c & 31 & ~segment
        if mode == "idx":
            source = LANE & segment | b & ~segment
        else:
            source = LANE ^ b if mode == "bfly" else LANE + b if mode == "down" else LANE - b
        valid = source >= limit if mode == "up" else source <= limit
        write(warp, lanes, value(warp)[np.where(valid, source, LANE)])
        write_flag(warp, lanes, valid)

    return run


@instruction("vote.sync")
def vote(op):
    mode = op.need("ballot", "any", "all")
    result, source, mask = op.operands
    op.converge(mask)
    write, predicate = op.destination(result, op.types[0]), op.source(source, "pred")

    def run(warp, lanes):
        ayes = bits_of(predicate(warp)) & lanes.bits
        outcome = {"ballot": np.uint32(ayes), "any": ayes != 0, "all": ayes == lanes.bits}[mode]
        write(warp, lanes, np.full(WARP_SIZE, outcome))

    return run


@instruction("redux.sync")
def reduce_lanes(op):
    functions = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}
    function = functions[op.need(*functions)]
    result, source, mask = op.operands
    op.converge(mask)
    write, read = op.destination(result, op.types[0]), op.source(source, op.types[0])

    def run(warp, lanes):
        values = read(warp)[lanes.index]
        write(warp, lanes, np.full(WARP_SIZE, function.reduce(values, dtype=values.dtype)))

    return run
