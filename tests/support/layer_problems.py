"""A layer of any sizes against float64, element by element.

A hidden value that rounds the other way would move a whole row, so no tight bound holds from end to
end. Each GEMM is held against float64 on the values that it really reads. The public GEMM
gives the hidden ones, since the same call gives the same bits. So do an MoE layer's GEMVs.
"""

import math
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

import hybrid_fp4 as fp4
from hybrid_fp4.api import moe
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.samples import random_nvfp4
from hybrid_fp4.core.epilogue import Activation, Epilogue
from hybrid_fp4.core.operands import Operands

KINDS = ("linear", "mlp", "experts")


class LayerProblem(NamedTuple):
    kind: str
    leading: tuple[int, ...]
    """The input's dimensions before the last."""
    in_features: int
    inner: int
    out_features: int
    dtype: torch.dtype
    activations: str
    input_scale: float | None
    activation: Activation
    bias: bool
    """For every projection."""
    experts: int
    top_k: int
    index_dtype: torch.dtype
    weights_dtype: torch.dtype
    row_scales: bool = False
    """Whether the weights have a global scale per row."""
    gated: bool = True
    """Only experts may lack a gate. relu2 then stands in for an activation that needs one."""
    weights_on_input: bool = False


class Poison(TorchFunctionMode):
    """Layers allocate their own outputs. These bytes are NaN in every float type."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function in (torch.empty, torch.Tensor.new_empty) and result.numel():
            result.view(-1).view(torch.uint8).fill_(0xFF)
        return result


def check_layer(problem, device, seed, rearranged=lambda tensor: tensor):
    """`rearranged` may give each of the layer's inputs other strides."""
    generator = torch.Generator(device).manual_seed(seed)
    x = torch.randn(*problem.leading, problem.in_features, generator=generator, device=device)
    x = x.to(problem.dtype)
    build = {"linear": _linear, "mlp": _mlp, "experts": _experts}[problem.kind]
    rows = x.view(math.prod(problem.leading), problem.in_features)
    layer, routing, expected = build(problem, rows, generator)
    routing = [tensor.view(*problem.leading, problem.top_k) for tensor in routing]
    inputs = [rearranged(tensor) for tensor in (x, *routing)]
    with Poison():
        y = layer(*inputs)
    assert (y.shape, y.dtype) == ((*problem.leading, problem.out_features), problem.dtype)
    mismatch = accuracy.first_mismatch([y.reshape(expected.values.shape)], [expected])
    assert mismatch is None, f"{problem}: {mismatch}"


def _weights(problem, generator, *stack):
    sizes = [(problem.inner, problem.in_features)] * 2 + [(problem.out_features, problem.inner)]
    return [_weight(problem, generator, *stack, *size) for size in sizes]


def _weight(problem, generator, *shape):
    return random_nvfp4(shape, generator, 0, 1 / math.sqrt(shape[-1] or 1), problem.row_scales)


def _operand(problem, rows):
    if problem.activations == "fp4":
        scale = problem.input_scale
        return fp4.quantize(rows.cpu(), scale, per_row=scale is None).to(rows.device)
    return rows.bfloat16() if rows.dtype is torch.float32 else rows


def _expect(problem, rows, weight, **others):
    out = rows.new_empty(len(rows), weight.shape[-2])
    return accuracy.expect(Epilogue(), Operands(_operand(problem, rows), weight, out, **others))


def _hidden(problem, rows, gate, up, biases, written=None, **offsets):
    a, activation = _operand(problem, rows), problem.activation
    out = rows.new_full((len(rows), problem.inner), torch.nan)
    if gate is None:
        fp4.grouped_gemm(a, up, bias=biases[1], activation=activation, out=out, **offsets)
        group = Operands(a, up, out, bias=biases[1], **offsets)
    else:
        gemm = fp4.grouped_dual_gemm if offsets else fp4.dual_gemm
        gemm(a, gate, up, bias=biases[:2], activation=activation, out=out, **offsets)
        group = Operands(a, gate, out, up, biases[0], bias2=biases[1], **offsets)
    if written is not None:
        out.copy_(written)
    expected = accuracy.expect(Epilogue.of(gate is not None, activation), group)
    mismatch = accuracy.first_mismatch([out], [expected])
    assert mismatch is None, f"the first half of {problem}: {mismatch}"
    return out


def _as_layer(problem, weight, bias=None):
    options = {"input_scale": problem.input_scale, "activations": problem.activations}
    return fp4.nn.Linear(weight, bias, **options)


def _bias(problem, generator, weight):
    bias = torch.randn(weight.shape[:-1], generator=generator, device=generator.device)
    return bias.to(problem.weights_dtype) if problem.bias else None


def _linear(problem, rows, generator):
    weight = _weight(problem, generator, problem.out_features, problem.in_features)
    bias = _bias(problem, generator, weight)
    return _as_layer(problem, weight, bias), (), _expect(problem, rows, weight, bias=bias)


def _mlp(problem, rows, generator):
    gate, up, down = weights = _weights(problem, generator)
    biases = [_bias(problem, generator, weight) for weight in weights]
    parts = (_as_layer(problem, *pair) for pair in zip(weights, biases, strict=True))
    layer = fp4.nn.GatedMLP(*parts, activation=problem.activation)
    hidden = _hidden(problem, rows, gate, up, biases)
    return layer, (), _expect(problem, hidden, down, bias=biases[2])


def _experts(problem, rows, generator):
    count, shape, device = problem.experts, (len(rows), problem.top_k), rows.device
    gate, up, down = _weights(problem, generator, count)
    if not problem.gated:
        gate = None
        if not isinstance(problem.activation, str):
            problem = problem._replace(activation="relu2")
    biases = [weight and _bias(problem, generator, weight) for weight in (gate, up, down)]
    layer = fp4.nn.Experts(
        gate,
        up,
        down,
        activation=problem.activation,
        biases=biases,
        input_scales=[weight and problem.input_scale for weight in (gate, up, down)],
        activations=problem.activations,
        weights_on_input=problem.weights_on_input,
    )
    # A token may pick an expert twice, or one that does not exist.
    index = torch.randint(-1, count + 1, shape, generator=generator, device=device)
    weights = torch.randn(shape, generator=generator, device=device).to(problem.weights_dtype)

    keys = torch.where(index < 0, count, index).flatten()
    order = keys.argsort(stable=True)
    ends = (keys <= torch.arange(count, device=device)[:, None]).sum(1).int()
    picked, factors = rows.repeat_interleave(problem.top_k, 0), weights.double().unsqueeze(-1)
    if problem.weights_on_input:
        picked, factors = (picked * weights.view(-1, 1)).to(problem.dtype), torch.ones_like(factors)
    with torch.no_grad():
        gemvs = moe.run_gemvs(layer.as_call(rows, index, weights))
    written = gemvs and gemvs.gate_up.out[order]
    hidden = _hidden(problem, picked[order], gate, up, biases, written, offsets=ends)
    values, slack = (
        part[order.argsort()].view(*shape, problem.out_features)
        for part in _expect(problem, hidden, down, bias=biases[2], offsets=ends)
    )
    # Each pick's row is rounded to the layer's type, and then multiplied and added in fp32.
    limits = torch.finfo(problem.dtype)
    slack = slack + (values.abs() + slack).clamp(min=limits.tiny) * (limits.eps / 2)
    slack = slack + (values.abs() + slack) * (problem.top_k * 2.0**-24)
    expected = accuracy.Expected((values * factors).sum(1), (slack * factors.abs()).sum(1))
    return layer, (index.to(problem.index_dtype), weights), expected
