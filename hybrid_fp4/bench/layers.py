"""The `layers` suite: our modules against bf16 ones with the same weights, dequantized."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.functional import linear, silu

from hybrid_fp4.api.quantize import quantize
from hybrid_fp4.bench.measure import FP8_OURS, Row, WrongResultError
from hybrid_fp4.bench.roofline import measure_roofline
from hybrid_fp4.bench.timing import time_contenders
from hybrid_fp4.bench.workload import Call, Contender
from hybrid_fp4.core.formats import NVFP4_BYTES
from hybrid_fp4.core.tensor import NVFP4Tensor
from hybrid_fp4.nn import Experts, GatedMLP, Linear

# Each mode's options, and how far it may be from the bf16 layer. The last two round twice.
_MODES: dict[str, tuple[dict[str, Any], float]] = {
    "W4A16": ({}, 0.02),
    "W4A4": ({"activations": "fp4"}, 0.25),
    FP8_OURS: ({"allow_fp8": True}, 0.1),
}
_INPUT_SCALE = 0.02
_TOP_K = 8


def measure(device: torch.device) -> Iterator[Row]:
    torch.manual_seed(0)
    weights = _random_weights((), 4096, 14336, device)  # Llama 3 8B.
    mlps = {
        mode: GatedMLP(*(Linear(w, input_scale=_INPUT_SCALE, **options) for w in weights))
        for mode, (options, _) in _MODES.items()
    }
    peer: torch.nn.Module = _PlainMLP(weights)
    for tokens in (1, 16, 512, 4096):
        x = torch.randn(tokens, 4096, dtype=torch.bfloat16, device=device)
        for row in _compare(f"GatedMLP {tokens}x4096x14336", mlps, peer, [x], 1, tokens):
            if tokens == 1 and not row.suite.endswith("W4A4"):
                share = _bytes(mlps["W4A16"]) / _bytes(peer)
                row.notes.append(f"GatedMLP holds {share:.1%} of the bf16 module's memory.")
            yield row

    weights = _random_weights((128,), 2048, 768, device)  # Qwen3-30B-A3B.
    scales = [_INPUT_SCALE] * 3
    layers = {
        mode: Experts(*weights, input_scales=scales, **options)
        for mode, (options, _) in _MODES.items()
    }
    peer = _PlainExperts(weights)
    for tokens in (1, 32, 1024, 4096):
        x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device=device)
        scores, index = torch.randn(tokens, 128, device=device).topk(_TOP_K)
        inputs, share = [x, index, scores.softmax(-1).bfloat16()], len(index.unique()) / 128
        name = f"Experts {tokens}x2048x768 E=128"
        yield from _compare(name, layers, peer, inputs, share, tokens * _TOP_K / 128)


def _compare(
    name: str,
    ours: dict[str, GatedMLP] | dict[str, Experts],
    peer: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    share_read: float,
    rows_per_weight: float,
) -> Iterator[Row]:
    def contender(layer: torch.nn.Module) -> Contender:
        def fresh_call() -> Call:
            own_layer, own_inputs = copy.deepcopy((layer, inputs))
            return lambda: [own_layer(*own_inputs)]

        return Contender(fresh_call, _bytes(layer) * share_read)

    weights, roofline = _bytes(peer) / 2, measure_roofline(inputs[0].device, "bf16")
    floor = roofline.time_for(2 * weights * rows_per_weight, weights * share_read * NVFP4_BYTES)
    layers = {"torch": peer, **ours}
    times = time_contenders({key: contender(layer) for key, layer in layers.items()}, floor)
    wanted = peer(*inputs).float()
    errors = {mode: float((ours[mode](*inputs) - wanted).norm() / wanted.norm()) for mode in ours}
    for mode, (_, allowed) in _MODES.items():
        if not errors[mode] < allowed:
            raise WrongResultError(f"{name} in {mode} is {errors[mode]:.1e} off the bf16 layer")
    for mode in ("W4A16", "W4A4"):
        columns = {"auto": times[mode], "torch": times["torch"]}
        if mode == "W4A16":
            columns[FP8_OURS] = times[FP8_OURS]
        yield Row(f"layers {mode}", name, errors[mode], columns, floor=floor)


def _random_weights(
    stack: tuple[int, ...], hidden: int, inner: int, device: torch.device
) -> list[NVFP4Tensor]:
    sizes = (inner, hidden), (inner, hidden), (hidden, inner)
    return [quantize(torch.randn(*stack, n, k, device=device) / k**0.5) for n, k in sizes]


def _bytes(layer: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in layer.buffers())


class _PlainMLP(torch.nn.Module):
    """As transformers writes it."""

    def __init__(self, weights: Sequence[NVFP4Tensor]) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            torch.nn.Buffer(weight.dequantize(torch.bfloat16)) for weight in weights
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(silu(linear(x, self.gate)) * linear(x, self.up), self.down)


class _PlainExperts(torch.nn.Module):
    """Sort, gather, two `torch._grouped_mm` around a fused gate, and a weighted sum."""

    def __init__(self, weights: Sequence[NVFP4Tensor]) -> None:
        super().__init__()
        gate, up, down = (weight.dequantize(torch.bfloat16) for weight in weights)
        self.gate_up, self.down = torch.nn.Buffer(torch.cat((gate, up), 1)), torch.nn.Buffer(down)
        self.experts = torch.arange(len(down), device=down.device)

    def forward(self, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        from hybrid_fp4.bench.gate import silu_multiply  # Triton is for Linux alone.

        keys, order = index.flatten().sort()
        ends = torch.searchsorted(keys, self.experts, right=True, out_int32=True)
        hidden = silu_multiply(torch._grouped_mm(x[order // _TOP_K], self.gate_up.mT, offs=ends))
        rows = torch._grouped_mm(hidden, self.down.mT, offs=ends)
        unsorted = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, index.shape)
        return (weights.unsqueeze(1) @ unsorted).squeeze(1)
