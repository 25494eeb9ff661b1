"""The state of a running cluster: its blocks, their warps, and their barriers."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.ptxsim.decoding import EXIT, RANK_SHIFT, Kernel
from tests.ptxsim.faults import Fault, Rule, require
from tests.ptxsim.lanes import ALL, bits_of, lanes_of
from tests.ptxsim.memory import GlobalMemory, SharedMemory
from tests.ptxsim.ordering import PAST, TIME_BITS, Agent, generic_proxy_flags, join, new_clock
from tests.ptxsim.shared_loads import SharedLoads
from tests.ptxsim.tensor_memory import TensorMemory


@dataclass(eq=False)
class Grid:
    """One launch."""

    kernel: Kernel
    size: tuple[int, int, int]
    warps: int
    smem_bytes: int
    parameters: np.ndarray
    memory: GlobalMemory
    use_pdl: bool
    first_serial: int
    """The number of its first cluster. Clusters are numbered as they run, across all launches."""


class Wait(NamedTuple):
    """What a blocking instruction returns. Once `ready()`, `finish()` runs and the lanes go on."""

    ready: Callable[[], bool]
    finish: Callable[[], None]


class Rendezvous:
    """A block's named barrier, the cluster's barrier, or the meeting of a pair's two warps."""

    def __init__(self):
        self.generation = 0
        self.aligned_at = None
        """The bar.sync at which warps are waiting. All others must come to the same one."""
        self._arrived = 0
        self._expected = None
        self._clock = new_clock()

    def arrive(self, warp, clock, expected):
        """`expected()` gives the number of warps to wait for, which falls as warps exit."""
        join(self._clock, clock)
        self._arrived += 1
        self._expected = expected
        generation, gathered = self.generation, self._clock
        self.settle()
        return Wait(lambda: self.generation > generation, lambda: join(warp.clock, gathered))

    def settle(self):
        if self._arrived and self._arrived >= self._expected():
            self.generation += 1
            self.aligned_at = None
            self._arrived = 0
            self._clock = new_clock()


class Path:
    """Lanes of one warp that are at the same instruction."""

    __slots__ = ("bits", "parked", "pc", "wait")

    def __init__(self, pc, bits):
        self.pc, self.bits = pc, bits
        self.wait = None
        self.parked = False
        """Whether these lanes are waiting for other lanes of the warp."""


class Warp:
    def __init__(self, block, index):
        self.block, self.cluster, self.index = block, block.cluster, index
        self.name = f"warp {index} of block {block.position}"
        self.registers = list(self.cluster.grid.kernel.fresh_registers)
        self.alive = ALL.bits
        self.paths = [Path(0, ALL.bits)]
        self.agent = Agent(self.cluster.agents, self.name)
        self.cluster.uses_generic_proxy[self.agent.number] = True
        self.clock = new_clock()
        self.clock[PAST, self.agent.number] = self.agent.now
        self.tensor_view = new_clock()[PAST]
        """What tcgen05 instructions may rely on: the clock at the last `after_thread_sync`."""
        self.relaxed_clock = new_clock()
        """What a relaxed arrival passes on: the clock at the last fence."""
        self.failed_poll = None
        self.cluster_wait = None
        self.collected_a = None
        """The operand A that the last tcgen05.mma left in the tensor core's collector."""
        self.queues = {}
        self.shared_loads = SharedLoads(self)

    def queue(self, name):
        """The agent for one kind of this warp's asynchronous work."""
        if name not in self.queues:
            self.queues[name] = Agent(self.cluster.agents, f"{name} of {self.name}")
        return self.queues[name]

    def knows(self, stamp, row=PAST):
        return self.clock[row, stamp >> TIME_BITS] >= stamp

    @property
    def runs_early(self):
        """Whether, for all that this warp knows, the launch before may still be running."""
        return self.cluster.grid.use_pdl and not self.knows(self.cluster.earlier_grids.now)

    def learn(self, stamp, row=PAST):
        agent = stamp >> TIME_BITS
        self.clock[row, agent] = max(self.clock[row, agent], stamp)

    def release(self):
        """The clock to hand to others. What this warp does from now on is not in it."""
        released = self.clock.copy()
        self.agent.now += 1
        self.learn(self.agent.now)
        return released

    def can_run(self):
        return any(path.wait.ready() if path.wait else not path.parked for path in self.paths)

    def run(self, budget):
        """Runs the lanes with the lowest program counter, until they block, split or merge."""
        path = self._next_path()
        steps = self.cluster.grid.kernel.steps
        stops = {other.pc for other in self.paths if other is not path}
        pc, present = path.pc, lanes_of(path.bits)
        try:
            for _ in range(budget):
                guard, members, run, target, _ = steps[pc]
                lanes = present if guard is None else lanes_of(bits_of(guard(self)) & path.bits)
                if not lanes.bits:
                    pc += 1
                elif run is None:
                    if lanes is not present or target == EXIT:
                        pc = self._split(path, pc, lanes.bits, target)
                        break
                    pc = target
                    if stops:
                        break
                elif members and members(self, lanes.first) & self.alive & ~lanes.bits:
                    path.parked = True
                    break
                elif wait := run(self, lanes):
                    path.wait = wait
                    break
                else:
                    pc += 1
                if pc in stops:
                    break
        except Fault as fault:
            fault.add_note(f"{self.name} at: {steps[pc].text}")
            raise
        path.pc = pc

    def _next_path(self):
        by_position, waiting = {}, []
        for path in self.paths:
            if path.wait and path.wait.ready():
                path.wait.finish()
                path.wait = None
                path.pc += 1
            if path.wait:
                waiting.append(path)
            elif (first := by_position.setdefault(path.pc, path)) is not path:
                first.bits |= path.bits
                first.parked = False
        self.paths = [*by_position.values(), *waiting]
        return min((p for p in by_position.values() if not p.parked), key=lambda p: p.pc)

    def _split(self, path, pc, taken, target):
        path.bits &= ~taken
        if target != EXIT:
            self.paths.append(Path(target, taken))
            return pc + 1
        self.alive &= ~taken
        self.paths = [other for other in self.paths if other.bits]
        for other in self.paths:
            other.parked = False
        if not self.alive:
            self.block.retire(self)
        return pc + 1


class Block:
    def __init__(self, cluster, rank, position):
        self.cluster, self.rank, self.position = cluster, rank, position
        grid = cluster.grid
        self.shared = SharedMemory(grid.kernel.static_shared_end + grid.smem_bytes, cluster)
        self.warps = [Warp(self, index) for index in range(grid.warps)]
        self.running = grid.warps
        self.barriers = defaultdict(Rendezvous)
        self.mbarriers = {}
        self.acquired_maps = set()
        self._visits = {}
        self._exit_clock = new_clock()

    @functools.cached_property
    def tensor_memory(self):
        return TensorMemory(self.cluster)

    def visit(self, *stamps):
        """Notes an access by another block or by asynchronous work. It must end before the exit.

        Any one of `stamps` proves that the access is over.
        """
        if not self.running:
            self._report_visitor(stamps[0])
        self._visits[tuple(stamp >> TIME_BITS for stamp in stamps)] = stamps

    def retire(self, warp):
        join(self._exit_clock, warp.clock)
        self.running -= 1
        for barrier in (*self.barriers.values(), self.cluster.barrier):
            barrier.settle()
        if self.running:
            return
        for stamps in self._visits.values():
            if all(stamp > self._exit_clock[PAST, stamp >> TIME_BITS] for stamp in stamps):
                self._report_visitor(stamps[0])
        if "tensor_memory" in vars(self) and self.tensor_memory.allocations:
            self.cluster.report(Rule.TMEM_ALLOCATION, f"block {self.position} exits holding it")

    def _report_visitor(self, stamp):
        self.cluster.report(Rule.EXITED, f"{self.position}, by {self.cluster.name_of(stamp)}")


class Cluster:
    def __init__(self, grid, positions, serial, schedule, report):
        self.grid, self.serial, self.schedule, self.report = grid, serial, schedule, report
        self.agents = []
        self.uses_generic_proxy = generic_proxy_flags()
        Agent(self.agents, "nothing")
        self.blocks = [Block(self, rank, position) for rank, position in enumerate(positions)]
        self.earlier_grids = Agent(self.agents, "an earlier launch")
        self.barrier = Rendezvous()
        self.pair_meetings = defaultdict(Rendezvous)
        self.pending = {}
        """Unfinished asynchronous work, in queues that each finish in order."""

    def name_of(self, stamp):
        return self.agents[stamp >> TIME_BITS].name

    def defer(self, work, queue=None):
        self.pending.setdefault(queue or work, deque()).append(work)

    def block_of_rank(self, rank):
        require(rank < len(self.blocks), Rule.BOUNDS, f"no block has rank {rank}")
        return self.blocks[rank]

    def locate(self, address):
        """The block and the offset that a shared-memory address names."""
        rank, offset = divmod(address % 2**32, 1 << RANK_SHIFT)
        return self.block_of_rank(rank), offset

    def blocks_in(self, mask):
        return [self.block_of_rank(rank) for rank in range(16) if mask >> rank & 1]
