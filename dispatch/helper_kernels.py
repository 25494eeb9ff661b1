"""The launches around the GEMMs: on their CUDA kernels where those run, else on the reference."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from hybrid_fp4.core import private
from hybrid_fp4.core.errors import UnsupportedError
from hybrid_fp4.core.operands import dense
from hybrid_fp4.core.reference import decoder
from hybrid_fp4.core.reference import quantizer as reference_quantizer
from hybrid_fp4.core.reference import routing as reference_routing
from hybrid_fp4.core.target import OLDEST_CAPABILITY, target_of
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.dispatch.notices import warn_of_slower_kernel
from hybrid_fp4.dispatch.plan import resolve_backend
from hybrid_fp4.ptx_kernels import norm, quantizer, router, routing

Result = TypeVar("Result")


def quantize(
    x: torch.Tensor, global_scale: torch.Tensor | None, per_row: bool = False
) -> NVFP4Tensor:
    if x.dtype is torch.float64:
        x = x.float()
    return _run(quantizer.quantize, reference_quantizer.quantize, x, global_scale, per_row)


def quantize_shared(
    x: torch.Tensor, input_scales: Sequence[torch.Tensor], out: NVFP4Tensor | None = None
) -> NVFP4Tensor:
    """Quantizes rows with the largest of the input scales, into `out` if it is given. With no
    scales, each row gets a dynamic one, in a new tensor."""
    if not input_scales:
        return quantize(x, None, per_row=True)
    scales = as_kernels_read(input_scales, x.device)
    return _run(quantizer.quantize_shared, reference_quantizer.quantize_shared, x, scales, out)


def as_kernels_read(scales: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """A layer's buffers may have been moved or replaced one by one."""
    return [scale.to(device, torch.float32).contiguous() for scale in scales]


def spread(x: torch.Tensor, index: torch.Tensor, experts: int) -> reference_routing.Spread:
    if not index.numel():
        return reference_routing.spread(x, index, experts)
    return _run(routing.spread, reference_routing.spread, x, index.contiguous(), experts)


def sort_picks(index: torch.Tensor, offsets: torch.Tensor, places: torch.Tensor) -> bool:
    """False if the kernel cannot be loaded. No GEMM can gather then, so it needs no fallback."""

    def sort(index: torch.Tensor) -> bool:
        routing.sort_picks(index, offsets, places)
        return True

    return _run(sort, lambda _: False, index)


def combine(rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    others = places.contiguous(), weights.contiguous()
    return _run(routing.combine, reference_routing.combine, rows, *others)


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run(norm.add_rms_norm, decoder.add_rms_norm, x, dense(residual), dense(weight), epsilon)


def router_logits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return _run(router.logits, torch.nn.functional.linear, x, dense(weight))


def softmax_top_k(
    logits: torch.Tensor, top_k: int, renormalizes: bool | None, is_padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    mask = None if is_padding is None else is_padding.bool().contiguous()
    # A model's config may hold None, which vLLM passes on and its own op takes as false.
    others = top_k, bool(renormalizes), mask
    return _run(router.softmax_top_k, decoder.softmax_top_k, logits, *others)


def _run(
    kernel: Callable[..., Result], reference: Callable[..., Result], x: torch.Tensor, *others: Any
) -> Result:
    backend, device = resolve_backend("auto"), x.device
    if target_of(device).capability < OLDEST_CAPABILITY or not x.numel() or backend == "reference":
        return reference(x, *others)
    if device.index != private.current_device():
        with torch.cuda.device(device):
            return _run(kernel, reference, x, *others)
    try:
        return kernel(dense(x), *others)
    except UnsupportedError as error:
        if backend == "ptx":
            raise
        warn_of_slower_kernel("ptx", str(error))
        return reference(x, *others)
