"""The `host` suite: the CPU time of a warm eager call, beside that of torch's bf16 equivalent."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.functional import linear, silu

from hybrid_fp4 import gpumode
from hybrid_fp4.api.gemm import dual_gemm, gemm, grouped_gemm
from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.bench.measure import Row
from hybrid_fp4.core.tensor import NVFP4Tensor

_CALLS = 200
_ROUNDS = 15
_WIDTH = 512
_FEW_GROUPS, _MANY_GROUPS = 8, 128

Call = Callable[[], object]


def measure(device: torch.device) -> Iterator[Row]:
    for name, calls in warm_calls(device).items():
        rounds = [[_time(call) for call in calls] for _ in range(_ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        yield Row("host", name, None, {"auto": ours, "torch": theirs})
    # Taking the minimum leaves out the calls that had to compile a kernel.
    planning = min(_time(call, 1) for call in itertools.islice(new_lists(device), _ROUNDS))
    yield Row("host", f"grouped_gemm, a new list of {_MANY_GROUPS}", None, {"auto": planning})


def warm_calls(device: torch.device) -> dict[str, tuple[Call, Call]]:
    """Ours, and torch's equivalent."""
    x, w, stack = (_random(device, *rows) for rows in ((16,), (_WIDTH,), (4, _WIDTH)))
    a, b, experts, transposed = quantize(x), quantize(w), quantize(stack), stack.mT
    ends = torch.arange(4, 17, 4, dtype=torch.int32, device=device)
    xs = [_random(device, 8 * rows) for rows in range(1, _FEW_GROUPS + 1)]
    all_a, all_b = list(map(quantize, xs)), [quantize(w) for _ in xs]
    plain_task, dual_task = _task(a, b), _task(a, b, quantize(w))
    tasks = list(map(_task, all_a, all_b))
    grouped_task = [(*t[:2], t[-1]) for t in tasks], None, [t[4:6] for t in tasks], None

    def plain() -> torch.Tensor:
        return linear(x, w)

    def gated() -> torch.Tensor:
        return silu(linear(x, w)) * linear(x, w)

    def listed() -> list[torch.Tensor]:
        return [linear(rows, w) for rows in xs]

    return {
        "gemm, W4A4": (lambda: gemm(a, b), plain),
        "gemm, W4A16": (lambda: gemm(x, b), plain),
        "dual_gemm": (lambda: dual_gemm(x, b, b), gated),
        "grouped_gemm, offsets": (
            lambda: grouped_gemm(x, experts, offsets=ends),
            lambda: torch._grouped_mm(x, transposed, offs=ends),
        ),
        f"grouped_gemm, a list of {_FEW_GROUPS}": (lambda: grouped_gemm(all_a, all_b), listed),
        "gpumode.gemm": (lambda: gpumode.gemm(plain_task), plain),
        "gpumode.dual_gemm": (lambda: gpumode.dual_gemm(dual_task), gated),
        f"gpumode.grouped_gemm of {_FEW_GROUPS}": (
            lambda: gpumode.grouped_gemm(grouped_task),
            listed,
        ),
    }


def new_lists(device: torch.device) -> Iterator[Call]:
    """Calls whose lists of sizes have not been seen before."""
    generator = torch.Generator().manual_seed(0)
    x, b = _random(device, 64), quantize(_random(device, _WIDTH))
    while True:
        rows = torch.randint(1, len(x) + 1, (_MANY_GROUPS,), generator=generator).tolist()
        yield functools.partial(grouped_gemm, [x[:m] for m in rows], [b] * _MANY_GROUPS)


def _random(device: torch.device, *rows: int) -> torch.Tensor:
    return torch.randn(*rows, _WIDTH, dtype=torch.bfloat16, device=device)


def _task(a: NVFP4Tensor, *weights: NVFP4Tensor) -> tuple[Any, ...]:
    """The tuple of a GPU MODE task, without the row-major scales, which are never read."""
    operands = a, *weights
    codes = [operand.data[None].permute(1, 2, 0) for operand in operands]
    atoms = [operand.scales.view(1, -1, _WIDTH // 64, 32, 4, 4) for operand in operands]
    c = torch.empty(1, a.shape[0], _WIDTH, dtype=torch.float16, device=a.device).permute(1, 2, 0)
    return *codes, *(None for _ in operands), *(view.permute(3, 4, 1, 5, 2, 0) for view in atoms), c


def _time(call: Call, calls: int = _CALLS) -> float:
    """Too few calls to fill the launch queue, so the host never waits for the GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6
