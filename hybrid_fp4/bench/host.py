"""The `host` suite: the CPU time of a warm eager call, beside that of torch's bf16 equivalent."""

import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import linear, silu

from hybrid_fp4.api.products import dual_gemm, gemm, grouped_gemm
from hybrid_fp4.api.quantization import quantize
from hybrid_fp4.bench.measure import Row

_CALLS = 200
_ROUNDS = 15


def measure(device: torch.device) -> Iterator[Row]:
    x, w, stack = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in ((16, 512), (512, 512), (4, 512, 512))
    )
    a, b, experts, transposed = quantize(x), quantize(w), quantize(stack), stack.mT
    ends = torch.arange(4, 17, 4, dtype=torch.int32, device=device)
    pairs = {
        "gemm, W4A4": (lambda: gemm(a, b), lambda: linear(x, w)),
        "gemm, W4A16": (lambda: gemm(x, b), lambda: linear(x, w)),
        "dual_gemm": (lambda: dual_gemm(x, b, b), lambda: silu(linear(x, w)) * linear(x, w)),
        "grouped_gemm, offsets": (
            lambda: grouped_gemm(x, experts, offsets=ends),
            lambda: torch._grouped_mm(x, transposed, offs=ends),
        ),
    }
    for name, calls in pairs.items():
        rounds = [[_time(call) for call in calls] for _ in range(_ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        yield Row("host", name, None, {"auto": ours, "torch": theirs})


def _time(call: Callable[[], object]) -> float:
    """Too few calls to fill the launch queue, so the host never waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) / _CALLS * 1e6
