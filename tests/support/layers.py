"""Random layers, and what they should compute."""

import pytest
import torch

import hybrid_fp4 as fp4
from tests.support.helpers import CLAMPED

HIDDEN, INNER, EXPERTS, TOP_K = 64, 96, 5, 3


def random_weight(*shape, gain=1.0, device="cpu"):
    return fp4.quantize((torch.randn(shape) * gain / shape[-1] ** 0.5).to(device))


def random_linear(activations, device, n=INNER, k=HIDDEN, gain=1.0, bias=False, **options):
    weight = random_weight(n, k, gain=gain, device=device)
    values = torch.randn(n).to(device) if bias else None
    return fp4.nn.Linear(weight, values, activations=activations, **options)


def random_mlp(activations, device, inner=INNER, **options):
    """Gate and up get global scales that are far apart."""
    sizes = (inner, HIDDEN, 2.0), (inner, HIDDEN, 0.5), (HIDDEN, inner, 1.0)
    return fp4.nn.GatedMLP(*(random_linear(activations, device, *s, **options) for s in sizes))


def random_experts(activations, device, count=EXPERTS, width=HIDDEN, **options):
    sizes = (INNER, HIDDEN), (INNER, HIDDEN), (width, INNER)
    weights = (random_weight(count, *size, device=device) for size in sizes)
    return fp4.nn.Experts(*weights, activations=activations, **options)


def unusual_experts(activations, device, gated=True, **options):
    """With biases and a global scale per row; either the clamped gate, or none."""
    sizes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    stacks = [torch.randn(EXPERTS, *size).to(device) / size[1] ** 0.5 for size in sizes]
    weights = [fp4.quantize(stack, per_row=True) for stack in stacks]
    biases = [torch.randn(stack.shape[:2]).bfloat16().to(device) for stack in stacks]
    if not gated:
        weights[0] = biases[0] = None
    options |= {"activation": CLAMPED if gated else "relu2", "activations": activations}
    return fp4.nn.Experts(*weights, biases=biases, weights_on_input=not gated, **options)


def random_routing(tokens, device, count=EXPERTS):
    weights, index = torch.rand(tokens, count, device=device).topk(TOP_K)
    return index, weights


def as_seen(x, activations, input_scale=None):
    """The values that a GEMM reads, for `x` [rows, K]."""
    if activations == "fp4":
        return fp4.quantize(x, input_scale, per_row=input_scale is None).dequantize(torch.float64)
    return (x.bfloat16() if x.dtype is torch.float32 else x).double()


def decoded(layer):
    return layer.weight.dequantize(torch.float64)


def assert_close(actual, wanted, roundings):
    """Element by element, to a few roundings of the largest."""
    allowed = roundings * torch.finfo(actual.dtype).eps * wanted.abs().max()
    assert ((actual.view(wanted.shape) - wanted).abs() <= allowed).all()


modes = pytest.mark.parametrize("activations", ["16bit", "fp4"])
kinds = pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
all_kinds = pytest.mark.parametrize("kind", ["linear", "mlp", "experts", "clamped", "ungated"])


def layer_and_inputs(kind, activations, device, scale=0.002):
    inputs = [torch.randn(7, HIDDEN, dtype=torch.bfloat16, device=device)]
    if kind in ("clamped", "ungated"):
        layer = unusual_experts(activations, device, gated=kind == "clamped")
        return layer, inputs + list(random_routing(7, device))
    if kind == "experts":
        scales = [scale and torch.linspace(1, 2, EXPERTS) * scale] * 3
        layer = random_experts(activations, device, input_scales=scales)
        return layer, inputs + list(random_routing(7, device))
    make = random_linear if kind == "linear" else random_mlp
    return make(activations, device, input_scale=scale), inputs
