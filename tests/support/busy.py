"""Repeats a call while other streams' kernels share its SMs, and counts the results that change.

A race inside an SM shows only if the neighbour runs on that SM at the same time. A large GEMM does
not: its CTAs need most of an SM's shared memory, as ours do, so the two only take turns. These
neighbours have small CTAs that keep the load and store pipeline full.
"""

import functools

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.checking.cases import (
    all_cases,
    operands_and_reference,
)
from tests.support.gemm_checks import assert_right
from tests.support.helpers import captured

_CALLS_PER_GRAPH = 20
# Multiples of every tile and every block of K, so that a larger case needs no other binary.
_MORE_N, _MORE_K = 6144, 6144


@functools.cache
def _neighbours():
    """Each graph with its stream, and the tensors that the graphs read."""
    x = torch.randn(1100, 8192, device="cuda", dtype=torch.bfloat16)

    floats = x.float()
    neighbours = []
    for work in (lambda: floats.T.contiguous(), lambda: fp4.quantize(x)):
        work()
        graph, _ = captured(lambda work=work: [work() for _ in range(_CALLS_PER_GRAPH)])
        neighbours.append((graph, torch.cuda.Stream()))
    return neighbours, (x, floats)


def changed_results(call, outs, calls):
    """How many of `calls` calls write other bits into `outs` than a call on an idle GPU does."""
    neighbours, _ = _neighbours()
    call()
    wanted = [out.clone() for out in outs]
    changed = torch.zeros((), dtype=torch.int64, device="cuda")

    def repeat():
        for _ in range(_CALLS_PER_GRAPH):
            for out in outs:
                out.fill_(torch.nan)
            call()
            for out, first in zip(outs, wanted, strict=True):
                changed.add_((out != first).any())

    # Graphs keep all streams full, which the host could not.
    ours, _ = captured(repeat)
    for _ in range(calls // _CALLS_PER_GRAPH):
        for graph, stream in neighbours:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                graph.replay()
        ours.replay()
    torch.cuda.synchronize()
    return changed.item()


def large_cases(kernel, target):
    """The kernel's small cases, with tiles for every SM and rings that wrap many times."""
    tokens = getattr(kernel, "tile", kernel).block_m
    for case in all_cases(kernel, target):
        shapes = tuple(
            (m, n + _MORE_N // 4, k + _MORE_K)
            if case.ends
            else (min(m, tokens), n + _MORE_N, k + _MORE_K)
            for m, n, k in case.problem.shapes
        )
        problem = case.problem._replace(shapes=shapes)
        if case.ends and tokens < 32:
            problem = problem.with_m(shapes[0][0] // 8)
            case = case._replace(ends=tuple(end // 8 for end in case.ends))
        if kernel.declines(problem, target) is None:
            yield case._replace(problem=problem)


def changed_results_of(kernel, case, target, calls):
    """The first result is held against float64."""
    device = torch.device("cuda", torch.cuda.current_device())
    groups, for_reference = operands_and_reference(case, device)
    run = kernel.load(case.problem, target, device)
    run(groups)
    assert_right(case.problem, for_reference, kernel.rounds_to_fp8)
    return changed_results(lambda: run(groups), [group.out for group in groups], calls)
