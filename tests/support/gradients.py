"""What gradients should be: float64 autograd on the dequantized weights."""

import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.epilogue import Epilogue
from tests.support.helpers import relative_error
from tests.support.layers import as_seen, decoded


def in_float64(tensor):
    return None if tensor is None else tensor.double()


def activated(activation, gate, up=None):
    epilogue = Epilogue.of(up is not None, activation)
    if epilogue.activation == "clamped_swiglu":
        # At the limit itself, the derivative of `clamp` is 1 up to torch 2.13, and then 0.
        limit, alpha, beta = epilogue.parameters
        gate = torch.where(gate > limit, limit, gate)
        up = torch.where(up.abs() > limit, limit * up.sign(), up)
        return gate * torch.sigmoid(alpha * gate) * (up + beta)
    return epilogue.activate(gate) * (1 if up is None else epilogue.up_factor(up))


def assert_gradients(result, wanted, inputs, roundings=2):
    """Compares the gradients of `inputs` under a random one for the result, in norm."""
    seed = torch.randn(result.shape).to(result)
    actual = torch.autograd.grad(result, inputs, seed)
    coarsest = torch.bfloat16 if inputs[0].dtype is torch.float32 else inputs[0].dtype
    allowed = roundings * max(torch.finfo(dtype).eps for dtype in (coarsest, result.dtype)) / 2
    for index, own in enumerate(torch.autograd.grad(wanted, inputs, seed.double())):
        assert (actual[index].shape, actual[index].dtype) == (own.shape, own.dtype)
        assert relative_error(actual[index], own) < allowed, index


def layer_in_float64(layer, x, *routing):
    """The layer's result. Each rounding has the layer's values, and passes its gradient through."""
    if isinstance(layer, fp4.nn.Experts):
        return _experts(layer, x, *routing)
    if isinstance(layer, fp4.nn.Linear):
        return _linear(layer, _seen(x.double(), x.dtype, layer.activations, layer))
    pair = layer.gate_proj, layer.up_proj
    a = _seen(x.double(), x.dtype, pair[0].activations, *pair)
    hidden = activated(layer.activation, *(_linear(part, a) for part in pair))
    down = layer.down_proj
    return _linear(down, _seen(hidden, x.dtype, down.activations, down))


def _linear(layer, a):
    return torch.nn.functional.linear(a, decoded(layer), in_float64(layer.bias))


def _seen(values, dtype, activations, *projections):
    rows = values.detach().to(dtype).reshape(-1, values.shape[-1])
    scales = [scale for own in projections if (scale := own.scale_in_use()) is not None]
    rounded = as_seen(rows, activations, max(scales, default=None)).view(values.shape)
    return values + (rounded - values).detach()


def _experts(layer, x, index, weights):
    is_real = (index >= 0) & (index < layer.num_experts)
    index, weights = index.clamp(0, layer.num_experts - 1), weights.double().unsqueeze(-1)

    def project(name, rows):
        bias = getattr(layer, f"{name}_bias")
        sums = torch.einsum("tpk,tpnk->tpn", rows, decoded(getattr(layer, name))[index])
        return sums if bias is None else sums + bias.double()[index]

    names = ["up_proj"] if layer.gate_proj is None else ["gate_proj", "up_proj"]
    rows = x.double().unsqueeze(1) * (weights if layer.weights_on_input else weights**0)
    rows = _seen(rows, x.dtype, layer.activations, *(getattr(layer, name) for name in names))
    hidden = activated(layer.activation, *(project(name, rows) for name in names))
    outputs = project("down_proj", _seen(hidden, x.dtype, layer.activations, layer.down_proj))
    return (outputs * is_real.unsqueeze(-1) * (1 if layer.weights_on_input else weights)).sum(1)
