"""The backward pass of a GEMM, on real tensors. The weights are frozen, and get no gradient."""

from collections.abc import Collection

import torch

from hybrid_fp4.api import eager
from hybrid_fp4.api.call import Call, Options
from hybrid_fp4.core.epilogue import Epilogue
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.dispatch import backward

Gradients = dict[str, torch.Tensor]
"""By the name of a field of the call."""

_BACKENDS = ("reference", "triton", "ptx")


def gemm(call: Call, gradient: torch.Tensor, wanted: Collection[str]) -> Gradients:
    """`out_dtype` in the options is the type for the gradient of `a`.

    Without an activation `a` itself is not read, and may be None.
    """
    options, offsets, dtype = call.options, call.offsets, call.options.out_dtype
    # A gradient of a wider type may lie outside fp16's range, whereas bf16 has the range of fp32.
    working = gradient.dtype if dtype is torch.float16 else torch.bfloat16
    if options.activation is None:
        before = [gradient]
    else:
        has_bias = "bias" in wanted or "bias2" in wanted
        out_format = FLOAT_NAMES[torch.float32 if has_bias else working]
        epilogue = Epilogue.of(call.b2 is not None, options.activation, out_format)
        before = backward.gate_gradients(epilogue, pre_activations(call), gradient, options.backend)

    found: Gradients = {}
    sides = zip(before, (call.b, call.b2), ("bias", "bias2"), strict=False)
    for own, weights, bias_name in sides:
        assert weights is not None
        if bias_name in wanted:
            found[bias_name] = _bias_gradient(own, getattr(call, bias_name), offsets)
        if "a" in wanted:
            term = backward.input_gradient(own.to(working), weights, offsets, options.backend)
            found["a"] = found["a"].add_(term) if "a" in found else term
    if "a" in wanted:
        found["a"] = found["a"].to(dtype)
    return found


def pre_activations(call: Call) -> list[torch.Tensor]:
    """Computes again, in fp32, what the fused epilogue took in and never stored."""
    _, _, allow_fp8, backend = call.options
    # A kernel that was pinned for the fused GEMM may not serve the plain one.
    options = Options(None, torch.float32, allow_fp8, backend if backend in _BACKENDS else "auto")
    return [
        eager.gemm(Call(options, call.a, weights, None, bias, call.offsets))
        for weights, bias in ((call.b, call.bias), (call.b2, call.bias2))
        if weights is not None
    ]


def _bias_gradient(
    gradient: torch.Tensor, bias: torch.Tensor, offsets: torch.Tensor | None
) -> torch.Tensor:
    if offsets is None:
        rows = gradient.unsqueeze(bias.ndim - 1).flatten(bias.ndim - 1, -2)
        return rows.sum(-2, dtype=torch.float32).to(bias.dtype)
    rows = torch.arange(len(gradient), dtype=offsets.dtype, device=offsets.device)
    experts = torch.searchsorted(offsets.cummax(0).values, rows, right=True)
    # The extra row collects the rows that belong to no expert.
    sums = gradient.new_zeros(len(offsets) + 1, gradient.shape[1], dtype=torch.float32)
    sums = sums.index_add_(0, experts, gradient.float())[:-1]
    return (sums if bias.ndim == 2 else sums.sum(0)).to(bias.dtype, copy=True)
