"""GPU time per call, from CUDA graphs that rotate through more data than the L2 cache holds."""

import functools
import math
import statistics
import time
from collections.abc import Mapping
from typing import TypeVar

import torch

from hybrid_fp4.bench.workload import Contender

Key = TypeVar("Key")

LEAST_ROTATED_BYTES = 160e6
# Where loads evict first, a part of L2 keeps its lines however many others pass through. Only many
# times its size makes that part too small to count.
_ROTATED_BYTES = 800e6
_MOST_ROTATED_SHARE = 0.01  # Of the GPU's memory. A copy of experts is far more than a call reads.
_MOST_COPIES = 256
_BURST_MICROSECONDS = 600
_ROUNDS = 9


def time_contenders(
    contenders: Mapping[Key, Contender],
    floor_microseconds: float,
    rounds: int = _ROUNDS,
    with_elementwise: bool = False,
    rotated_bytes: float | None = None,
) -> dict[Key, float]:
    """Median microseconds per call. Contenders take turns, in short bursts with rests between,
    because sustained load lowers the clock.

    With `with_elementwise`, each time includes a small kernel of torch's after the call. It lets no
    launch start early, so the next call pays for its whole start.
    """
    if rotated_bytes is None:
        room = _MOST_ROTATED_SHARE * torch.cuda.get_device_properties().total_memory
        rotated_bytes = min(max(room, LEAST_ROTATED_BYTES), _ROTATED_BYTES)
    wanted_calls = min(max(_BURST_MICROSECONDS / floor_microseconds, 3), 40)
    graphs = {
        key: _Graph(contender, wanted_calls, with_elementwise, rotated_bytes)
        for key, contender in contenders.items()
    }
    samples: dict[Key, list[float]] = {key: [] for key in graphs}
    for _ in range(rounds):
        for key, graph in graphs.items():
            samples[key].append(graph.time())
    return {key: statistics.median(times) for key, times in samples.items()}


class _Graph:
    def __init__(
        self,
        contender: Contender,
        wanted_calls: float,
        with_elementwise: bool,
        rotated_bytes: float,
    ) -> None:
        copies = min(max(math.ceil(rotated_bytes / contender.input_bytes), 2), _MOST_COPIES)
        self._calls = [contender.fresh_call() for _ in range(copies)]
        self._calls *= math.ceil(wanted_calls / copies)
        self._graph = torch.cuda.CUDAGraph()
        self._residual = torch.zeros(4096, device="cuda").add_(1)
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._calls[0]()
            stream.synchronize()
            self._graph.capture_begin()
            try:
                for call in self._calls:
                    call()
                    if with_elementwise:
                        self._residual.add_(1)
            finally:
                self._graph.capture_end()

    def time(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The first replay keeps the GPU busy while the host queues the timed one.
        self._graph.replay()
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        milliseconds = start.elapsed_time(end)
        time.sleep(4 * milliseconds / 1000)
        return milliseconds * 1000 / len(self._calls)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
