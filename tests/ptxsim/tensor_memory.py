"""One block's tensor memory: its allocations, and the order of accesses to it."""

import numpy as np

from tests.ptxsim.faults import Rule, require
from tests.ptxsim.ordering import PAST, THREAD_FENCED, History, unknown_to

LANES = 128
COLUMNS = 512
ALL_LANES = slice(0, LANES)


class TensorMemory:
    def __init__(self, cluster):
        self.cells = np.full((LANES, COLUMNS), 0xFFFFFFFF, np.uint32)
        self.history = History((LANES, COLUMNS))
        self.allocations = {}
        self.may_allocate = True
        self._allocated = np.zeros(COLUMNS, bool)
        self._largest_request = COLUMNS
        self._cluster = cluster
        self._report = cluster.report

    def allocate(self, columns):
        rule = Rule.TMEM_ALLOCATION
        require(columns in (32, 64, 128, 256, 512), rule, f"{columns} columns")
        require(self.may_allocate, rule, "the permit was given up")
        require(columns <= self._largest_request, rule, "larger than an earlier request")
        free = np.flatnonzero(~self._allocated.reshape(-1, columns).any(axis=1))
        require(free.size, Rule.DEADLOCK, f"{columns} columns of tensor memory are never free")
        base = int(free[-1 if self._cluster.schedule.allocates_high else 0]) * columns
        self._allocated[base : base + columns] = True
        self.allocations[base] = self._largest_request = columns
        return base

    def free(self, base, columns):
        if self.allocations.get(base) != columns:
            detail = f"frees {columns} columns at {base}, but holds {self.allocations}"
            self._report(Rule.TMEM_ALLOCATION, detail)
            self.allocations.clear()
        self.allocations.pop(base, None)
        self._allocated[base : base + columns] = False

    def check_idle(self, base, columns, warp):
        region = np.s_[:, base : base + columns]
        if unknown := self.history.unordered_access(region, warp.clock[PAST]):
            self._report(Rule.TMEM_FREED_IN_USE, self._describe(region, "used", unknown))
        elif unfenced := self.history.unordered_access(region, warp.tensor_view):
            self._report_fence(region, warp, unfenced)

    def region(self, lanes, column, columns):
        """An index into `cells`. `lanes` is a slice or an array."""
        require(column + columns <= COLUMNS, Rule.BOUNDS, f"tensor column {column + columns - 1}")
        if not self._allocated[column : column + columns].all():
            detail = f"columns {column} to {column + columns - 1}, but holds {self.allocations}"
            self._report(Rule.TMEM_COLUMNS, detail)
        return lanes, slice(column, column + columns)

    def note_read(self, region, warp, stamp, known):
        """`known` is the warp's clock row, plus the earlier work in this access's own queue."""
        writes = self.history.writes[region]
        unknown = unknown_to(known, writes)
        if unknown == 0:
            self._report(Rule.UNINITIALIZED, self._describe(region, "written", 0))
        elif unknown is not None:
            self._report(Rule.MISSING_WAIT, self._describe(region, "written", unknown))
        elif unfenced := unknown_to(warp.tensor_view, writes):
            self._report_fence(region, warp, unfenced)
        self.history.note_read(region, stamp)

    def note_write(self, region, warp, stamp, known):
        if unknown := self.history.unordered_access(region, known):
            self._report(Rule.IN_USE, self._describe(region, "used", unknown))
        elif unfenced := self.history.unordered_access(region, warp.tensor_view):
            self._report_fence(region, warp, unfenced)
        self.history.writes[region] = stamp

    def _report_fence(self, region, warp, stamp):
        side = "after" if warp.knows(stamp, THREAD_FENCED) else "before"
        detail = f"no fence::{side}_thread_sync for {self._describe(region, 'used', stamp)}"
        self._report(Rule.THREAD_FENCE, detail)

    def _describe(self, region, verb, stamp):
        span = f"{region[1].start} to {region[1].stop - 1}"
        return f"tensor columns within {span}, {verb} by {self._cluster.name_of(stamp)}"
