"""Test cases as data."""

from typing import NamedTuple

import torch

from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.samples import random_groups


class Case(NamedTuple):
    problem: Problem
    bias: bool = False
    ends: tuple[int, ...] | None = None

    def operands(self):
        """The same on every call. The outputs and the padding of scales hold NaN."""
        groups = random_groups(
            self.problem, torch.device("cpu"), ends=self.ends, with_bias=self.bias
        )
        for group in groups:
            # The other byte that padding may hold, which is no legal scale at all.
            padding = group.b.scales.view(torch.uint8)
            padding.masked_fill_(padding == 0x7F, 0xFF)
        return groups

    def __str__(self):
        return str(self.problem).replace(" ", "_")


def dense(m, n, k, count=1, bias=False, **options):
    return Case(Problem("dense", ((m, n, k),), count, **options), bias)


def listed(*shapes, **options):
    return Case(Problem("list", shapes, **options))


def experts(m, n, k, ends, **options):
    return Case(Problem("experts", ((m, n, k),), len(ends), **options), ends=tuple(ends))
