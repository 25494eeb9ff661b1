"""The least time that this GPU could take, from its measured rates."""

import functools
from typing import NamedTuple

import torch

from hybrid_fp4.bench.peers import peers_for
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.bench.timing import time_contenders
from hybrid_fp4.bench.workload import Call, Contender, Workload

_COPIED_BYTES = 1 << 29
_LARGE_PRODUCT = "4096x4096x7168"


class Roofline(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor(self, workload: Workload) -> float:
        """Microseconds for the arithmetic, or to read the inputs, whichever is longer."""
        arithmetic = workload.problem.flops / self.flops_per_second
        return max(arithmetic, workload.input_bytes() / self.bytes_per_second) * 1e6


@functools.cache
def measure_roofline(device: torch.device, a_format: str) -> Roofline:
    """The rate of torch's fastest large product, and of a large copy."""

    def fresh_copy() -> Call:
        source = torch.randint(256, (_COPIED_BYTES,), dtype=torch.uint8, device=device)
        destination = torch.empty_like(source)
        return lambda: [destination.copy_(source)]

    workload = Workload(parse_shape(_LARGE_PRODUCT, a_format), device)
    contenders = {name: make(workload) for name, make in peers_for(workload) if name != "humming"}
    times = time_contenders(contenders | {"copy": Contender(fresh_copy, _COPIED_BYTES)}, 300)
    bytes_per_second = 2 * _COPIED_BYTES / times.pop("copy") * 1e6
    return Roofline(workload.problem.flops / min(times.values()) * 1e6, bytes_per_second)
