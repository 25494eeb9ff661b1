"""Happens-before, by vector clocks, so that a race is reported whichever side ran first.

- An *agent* is anything whose actions happen in order: a warp, one of a warp's asynchronous queues,
  or an mbarrier. An mbarrier stands for the copies that complete on it, and its time is its phase.
- A *stamp* names a moment of one agent. It packs the agent's number and its time into an int32.
- A *clock* is what one observer knows: for each agent, the latest stamp that has surely happened.
  It has three rows. `PAST` is that knowledge itself. `PROXY_FENCED` and `THREAD_FENCED` hold only
  what has also been followed by a proxy fence or by a tcgen05 fence.
"""

import numpy as np

from tests.ptxsim.faults import Rule, require

PAST, PROXY_FENCED, THREAD_FENCED = range(3)
TIME_BITS = 22
_AGENTS = 512
_NEVER = 2**TIME_BITS - 1

_BEGINNING = np.tile(np.arange(_AGENTS, dtype=np.int32) << TIME_BITS, (3, 1))
_BEGINNING[:, 0] = -1  # Stamp 0 marks what was never written.


def new_clock():
    return _BEGINNING.copy()


def generic_proxy_flags():
    """For each agent's number, whether its writes go through the generic proxy."""
    return np.zeros(_AGENTS, bool)


def join(clock, other):
    np.maximum(clock, other, out=clock)


class Agent:
    def __init__(self, agents, name):
        require(len(agents) < _AGENTS, Rule.UNKNOWN, "too many warps, queues and barriers")
        self.name = name
        self.number = len(agents)
        self.now = self.number << TIME_BITS | 1
        self.in_flight = self.number << TIME_BITS | _NEVER
        agents.append(self)


def unknown_to(known, stamps):
    """One of `stamps` that the clock row `known` does not cover, or None."""
    low, high = stamps.min(), stamps.max()
    if low >> TIME_BITS == high >> TIME_BITS:
        return high if high > known[high >> TIME_BITS] else None
    missing = stamps[stamps > known[stamps >> TIME_BITS]]
    return missing.max() if missing.size else None


class History:
    """The last write of each cell of a memory, and each agent's last read."""

    def __init__(self, shape):
        self.writes = np.zeros(shape, np.int32)
        self._reads = {}
        self._latest_read = {}

    def note_read(self, cells, stamp):
        agent = stamp >> TIME_BITS
        if agent not in self._reads:
            self._reads[agent] = np.zeros(self.writes.shape, np.int32)
        self._reads[agent][cells] = self._latest_read[agent] = stamp

    def unordered_access(self, cells, known):
        """The stamp of a read or a write of `cells` that `known` does not cover, or None."""
        for agent, latest in self._latest_read.items():
            if latest > known[agent] and (read := self._reads[agent][cells].max()) > known[agent]:
                return read
        return unknown_to(known, self.writes[cells]) or None
