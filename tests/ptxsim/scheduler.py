"""Decides which warp runs next, and when asynchronous work finishes."""

import random
from typing import NamedTuple

from tests.ptxsim.faults import Fault, Rule

_TURN = 2000
"""The most instructions that a warp runs before the scheduler chooses again."""
_MOST_TURNS = 1_000_000
"""A cluster that takes more turns than this is assumed to spin for ever."""


class Schedule(NamedTuple):
    completion: str
    """When work finishes: "early" at once, "late" when no warp can run, or at "random"."""
    seed: int = 0

    @property
    def allocates_high(self):
        """Whether tensor memory comes from the top, which exposes a base assumed to be zero."""
        return self.completion != "early"

    def __str__(self):
        return f"random{self.seed}" if self.completion == "random" else self.completion


EARLY = Schedule("early")
LATE = Schedule("late")


def shuffled(seed):
    return Schedule("random", seed)


def run_cluster(cluster):
    completion = cluster.schedule.completion
    chance = random.Random(cluster.schedule.seed << 32 | cluster.serial)
    warps = [warp for block in cluster.blocks for warp in block.warps]
    pending = cluster.pending
    for _ in range(_MOST_TURNS):
        while pending and completion == "early":
            _finish(pending, next(iter(pending)))
        if completion == "random":
            order = chance.sample(warps, len(warps))
        else:
            order = warps if completion == "early" else reversed(warps)
        warp = next((warp for warp in order if warp.can_run()), None)
        if completion == "random" and pending and (warp is None or chance.random() < 0.5):
            _finish(pending, chance.choice(list(pending)))
        elif warp:
            warp.run(chance.randint(1, _TURN // 10) if completion == "random" else _TURN)
        elif pending:
            _finish(pending, next(reversed(pending)))
        else:
            break
    steps = cluster.grid.kernel.steps
    stuck = [f"{warp.name} at: {steps[path.pc].text}" for warp in warps for path in warp.paths]
    if stuck:
        raise Fault(Rule.DEADLOCK, "\n".join(stuck))


def _finish(pending, queue):
    work = pending[queue].popleft()
    if not pending[queue]:
        del pending[queue]
    work()
