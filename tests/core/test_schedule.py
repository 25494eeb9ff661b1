"""The host's count of tiles, against counting them one by one."""

import itertools

import pytest

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.schedule import Schedule


def tiles_for(ends, m, schedule):
    """Each run of rows is covered from the aligned row at or before its first."""
    return sum(
        len(range(begin - begin % schedule.m_alignment, end, schedule.block_m))
        for begin, end in itertools.pairwise([0, *ends, m])
        if begin < end
    )


@pytest.mark.parametrize(
    ("block_m", "m_alignment"), [(1, 1), (4, 1), (4, 2), (6, 2), (4, 4), (8, 4), (12, 4)]
)
@pytest.mark.parametrize("experts", [1, 2, 3])
def test_no_routing_needs_more_tiles(block_m, m_alignment, experts):
    schedule = Schedule(block_m, 8, m_alignment)
    for m in range(1, 34):
        routings = itertools.combinations_with_replacement(range(m + 1), experts)
        most = max(tiles_for(ends, m, schedule) for ends in routings)
        bound = schedule.tiles(Problem("experts", ((m, 8, 16),), experts), 0)
        assert most <= bound, m
        # Given enough rows, the bound is reached, or with alignment missed by one tile at most.
        if m_alignment == 1 or m > experts * (block_m + m_alignment):
            assert bound - most <= (m_alignment > 1), m


def test_two_experts_that_share_their_first_rows_with_the_unrouted_ones():
    schedule = Schedule(64, 8, m_alignment=8)
    assert tiles_for([1, 2], 65, schedule) == 4
    assert schedule.tiles(Problem("experts", ((65, 8, 16),), 2), 0) == 4


def test_dense_and_listed_products():
    assert Schedule(16, 32).tiles(Problem("dense", ((33, 65, 16),), 5), 0) == 5 * 3 * 3
    listed = Problem("list", ((1, 1, 16), (32, 129, 16)))
    assert [Schedule(16, 32, 8, 128).tiles(listed, group) for group in (0, 1)] == [4, 2 * 8]
