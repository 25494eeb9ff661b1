"""Global and shared memory, which check every access."""

import bisect

import numpy as np

from tests.ptxsim.decoding import RESERVED_SHARED_BYTES
from tests.ptxsim.faults import Fault, Rule, require
from tests.ptxsim.ordering import PAST, PROXY_FENCED, TIME_BITS, History, unknown_to

SHARED_WINDOW = 1 << 56
PARAMETER_WINDOW = 2 << 56
"""Where shared memory and parameters lie among generic addresses. Global ones are the host's."""

_POISON = 0xFF


def byte_cells(addresses, width, report):
    """[n] addresses of naturally aligned accesses -> [n, width] byte addresses."""
    if np.bitwise_or.reduce(addresses) & (width - 1):
        report(Rule.ALIGNMENT, f"{width} bytes at {addresses[addresses % width > 0][0]:#x}")
    return addresses[:, None] + np.arange(width)


def swizzled(addresses, width):
    """TMA's swizzle: within `width` bytes, a 16-byte piece's index is XORed with the line's."""
    return addresses ^ (addresses >> 7 & (width // 16 - 1)) << 4 if width else addresses


class Buffer:
    def __init__(self, name, data, initialized):
        self.name = name
        self.data = data
        self.address = data.ctypes.data
        self.initialized = np.full(len(data), initialized)
        self.writers = None
        """For each byte, the serial number of the last cluster that stored to it."""


class Footprint:
    """What one launch may still be using when the next one starts early."""

    def __init__(self, has_waited):
        self.read, self.written = set(), set()
        self.has_waited = has_waited
        self.triggers_before_waiting = False

    def conflicts(self, buffer, writes):
        """Whether the next launch must wait before it makes this access.

        If this launch let the next one start before it had itself waited, then still earlier
        launches may be running too, and they may be using any buffer.
        """
        if self.triggers_before_waiting or not self.has_waited:
            return True
        return buffer in self.written or (writes and buffer in self.read)


class GlobalMemory:
    def __init__(self, report):
        self._report = report
        self._buffers = []
        self._starts = []
        self.footprint = self._footprint_before = Footprint(has_waited=False)

    def begin_launch(self, use_pdl):
        self._footprint_before, self.footprint = self.footprint, Footprint(has_waited=not use_pdl)

    def map(self, name, data, initialized):
        """Makes a flat uint8 array reachable at its own address, and no byte beyond it."""
        buffer = Buffer(name, data, initialized)
        position = bisect.bisect(self._starts, buffer.address)
        self._starts.insert(position, buffer.address)
        self._buffers.insert(position, buffer)
        return buffer

    def read(self, cells, warp):
        values = np.empty(cells.shape, np.uint8)
        for buffer, part, offsets in self._by_buffer(cells, warp, writes=False):
            if not buffer.initialized[offsets].all():
                first = offsets[~buffer.initialized[offsets]][0]
                self._report(Rule.UNINITIALIZED, f"byte {first} of {buffer.name}")
            values[part] = buffer.data[offsets]
        return values

    def write(self, cells, values, warp, atomic=False):
        cluster = warp.cluster
        for buffer, part, offsets in self._by_buffer(cells, warp, writes=True):
            if buffer.writers is None:
                buffer.writers = np.zeros(len(buffer.data), np.int32)
            if not atomic:
                writers = buffer.writers[offsets]
                if ((writers >= cluster.grid.first_serial) & (writers != cluster.serial)).any():
                    self._report(Rule.IN_USE, f"two clusters store to one byte of {buffer.name}")
                buffer.writers[offsets] = cluster.serial
            buffer.data[offsets] = values.reshape(cells.shape)[part]
            buffer.initialized[offsets] = True

    def _by_buffer(self, cells, warp, writes):
        """Each buffer that the lanes reach, which of `cells` lie in it, and their offsets."""
        low, high = int(cells.min()), int(cells.max())
        while True:
            buffer = self.buffer_at(low)
            self._check_dependency(buffer, warp, writes)
            end = buffer.address + len(buffer.data)
            part = ... if high < end and low == cells.min() else (cells >= low) & (cells < end)
            yield buffer, part, cells[part] - buffer.address
            if high < end:
                return
            low = int(cells[cells >= end].min())

    def buffer_at(self, address):
        position = bisect.bisect(self._starts, address) - 1
        require(position >= 0, Rule.BOUNDS, f"global address {address:#x}")
        buffer = self._buffers[position]
        offset, size = address - buffer.address, len(buffer.data)
        require(offset < size, Rule.BOUNDS, f"byte {offset} of {buffer.name}, which has {size}")
        return buffer

    def _check_dependency(self, buffer, warp, writes):
        """Checks for `griddepcontrol.wait`. The first launch needs it even to read a weight."""
        (self.footprint.written if writes else self.footprint.read).add(buffer)
        if warp.runs_early and self._footprint_before.conflicts(buffer, writes):
            self._report(Rule.MISSING_WAIT, f"{buffer.name} is used before griddepcontrol.wait")


class SharedMemory:
    """One block's shared memory. `cells` are byte offsets, and `clock` is the accessor's clock."""

    def __init__(self, size, cluster):
        self.data = np.full(size, _POISON, np.uint8)
        self.history = History(size)
        self._cluster = cluster
        self._report = cluster.report

    def check_bounds(self, cells):
        low, high = cells.min(), cells.max()
        if low < RESERVED_SHARED_BYTES or high >= len(self.data):
            detail = f"shared bytes {low} to {high}, of {RESERVED_SHARED_BYTES} to {len(self.data)}"
            raise Fault(Rule.BOUNDS, detail)

    def note_read(self, cells, clock, stamp, async_proxy=False):
        self.check_bounds(cells)
        writes = self.history.writes[cells]
        unknown = unknown_to(clock[PAST], writes)
        if unknown == 0:
            self._report(Rule.UNINITIALIZED, f"shared byte {cells[writes == 0][0]}")
        elif unknown is not None:
            self._report(Rule.MISSING_WAIT, self._describe(cells, "written", unknown))
        elif async_proxy:
            stores = writes[self._cluster.uses_generic_proxy[writes >> TIME_BITS]]
            if stores.size and (unfenced := unknown_to(clock[PROXY_FENCED], stores)):
                self._report(Rule.PROXY_FENCE, self._describe(cells, "written", unfenced))
        self.history.note_read(cells, stamp)

    def note_write(self, cells, clock, stamp, async_proxy=False):
        """A write by TMA also needs a proxy fence: it can overtake a load in spite of a barrier."""
        self.check_bounds(cells)
        if unknown := self.history.unordered_access(cells, clock[PAST]):
            self._report(Rule.IN_USE, self._describe(cells, "used", unknown))
        elif async_proxy:
            known = np.where(self._cluster.uses_generic_proxy, clock[PROXY_FENCED], clock[PAST])
            if unfenced := self.history.unordered_access(cells, known):
                self._report(Rule.UNFENCED_REFILL, self._describe(cells, "used", unfenced))
        self.history.writes[cells] = stamp

    def _describe(self, cells, verb, stamp):
        span = f"{cells.min()} to {cells.max()}"
        return f"shared bytes within {span}, {verb} by {self._cluster.name_of(stamp)}"
