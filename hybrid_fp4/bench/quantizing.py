"""The `quantize` suite: the GPU quantizer against the time to move its bytes once."""

from collections.abc import Iterator

import torch

from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.bench.measure import Row, WrongResultError
from hybrid_fp4.bench.roofline import measure_roofline
from hybrid_fp4.bench.timing import time_contenders
from hybrid_fp4.bench.workload import Call, Contender
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.reference import quantizer as reference


def measure(device: torch.device) -> Iterator[Row]:
    for rows in (1, 128, 4096):
        x = torch.randn(rows, 7168, dtype=torch.bfloat16, device=device)
        floor = measure_roofline(device, "bf16").time_for(0, x.nbytes + x.numel() * NVFP4_BYTES)
        wanted = reference.quantize(x, None)
        for label, scale in (("given", wanted.global_scale), ("fitted", None)):
            name = f"quantize {rows}x7168, scale {label}"
            if not quantize(x, scale).dequantize().equal(wanted.dequantize()):
                raise WrongResultError(f"{name} differs from the reference")
            times = time_contenders({"auto": _contender(x, scale)}, floor)
            yield Row("quantize", name, 0.0, times, floor=floor)


def _contender(x: torch.Tensor, scale: torch.Tensor | None) -> Contender:
    def fresh_call() -> Call:
        own, kept = x.clone(), []

        def call() -> list[torch.Tensor]:
            # Freed results would share one address, and never leave L2.
            kept.append(quantize(own, scale))
            return [kept[-1].data]

        return call

    return Contender(fresh_call, x.nbytes)
