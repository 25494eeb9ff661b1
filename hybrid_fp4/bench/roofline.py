"""The least time that this GPU could take, from its measured rates."""

import functools
from typing import NamedTuple

import torch

from hybrid_fp4.bench.peers import torch_peers
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.bench.timing import time_contenders
from hybrid_fp4.bench.workload import Call, Contender, Workload

_STREAMED_BYTES = 1 << 30
_LARGE_PRODUCT = "4096x4096x7168"


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor(self, workload: Workload) -> float:
        return self.time_for(workload.problem.flops, workload.input_bytes())

    def time_for(self, flops: float, moved_bytes: float) -> float:
        """Microseconds for the arithmetic, or to move the bytes, whichever is longer."""
        return max(flops / self.flops_per_second, moved_bytes / self.bytes_per_second) * 1e6


@functools.cache
def measure_roofline(device: torch.device, a_format: str) -> Roofline:
    """The rates of torch's fastest large product, and of its fastest pass over memory."""

    def fresh_sum() -> Call:
        source = torch.rand(_STREAMED_BYTES // 4, device=device)
        return lambda: [source.sum()]

    def fresh_negation() -> Call:
        source = torch.rand(_STREAMED_BYTES // 8, device=device)
        return lambda: [source.neg()]

    workload = Workload(parse_shape(_LARGE_PRODUCT, a_format), device)
    contenders = {name: make(workload) for name, make in torch_peers(workload)}
    passes = {
        make.__name__: Contender(make, _STREAMED_BYTES) for make in (fresh_sum, fresh_negation)
    }
    product_time, pass_time = (min(time_contenders(c, 300).values()) for c in (contenders, passes))
    return Roofline(workload.problem.flops / product_time * 1e6, _STREAMED_BYTES / pass_time * 1e6)
