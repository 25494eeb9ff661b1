"""How many tiles cover a problem. Every back end sizes its grid from this count."""

from typing import NamedTuple

from hybrid_fp4.core.arithmetic import ceil_div, round_up
from hybrid_fp4.core.problem import Problem


class Schedule(NamedTuple):
    """Tiles of `block_m` rows by `block_n` columns of the output."""

    block_m: int
    block_n: int
    m_alignment: int = 1
    """An expert's first tile starts at a multiple of this, which divides `block_m`."""
    n_alignment: int = 1
    """The tiles cover N rounded up to this."""

    def tiles(self, problem: Problem, group: int) -> int:
        """The number of tiles in one group. For experts, it is an upper bound over all offsets."""
        m, n, _ = problem.shapes[group]
        across = ceil_div(round_up(n, self.n_alignment), self.block_n)
        if problem.form != "experts":
            return problem.count * ceil_div(m, self.block_m) * across
        # The rows fall into runs: one for each expert that has rows, and one past the last end.
        # Count in units of `m_alignment` rows. In the worst case, each run starts in the unit where
        # the run before it ended, and fills only one unit of its last tile.
        runs = min(problem.count + 1, m)
        units = ceil_div(m, self.m_alignment) + (runs - 1 if self.m_alignment > 1 else 0)
        tile_units = self.block_m // self.m_alignment
        return (units + runs * (tile_units - 1)) // tile_units * across
