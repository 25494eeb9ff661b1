"""A layer shares no memory with its arguments, another layer or a state that it has loaded."""

import copy

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.tensor import tensors_of
from tests.support.helpers import assert_same_bits
from tests.support.layers import (
    HIDDEN,
    kinds,
    layer_and_inputs,
    random_experts,
    random_linear,
    random_routing,
    random_weight,
)


def layers_and_inputs(kind, device):
    """Two layers that differ in every tensor, and inputs for both."""
    layer, inputs = layer_and_inputs(kind, "fp4", device)
    other, _ = layer_and_inputs(kind, "fp4", device, scale=0.004)
    if kind == "linear":
        layer, other = (
            random_linear("fp4", device, bias=True, input_scale=s) for s in (2e-3, 4e-3)
        )
    return layer, other, inputs


def test_layers_made_from_one_weight_and_bias(device):
    other = random_linear("16bit", device, gain=5, bias=True)
    w, bias = random_weight(*other.weight.shape, device=device), torch.randn_like(other.bias)
    w_before = fp4.NVFP4Tensor(*(tensor.clone() for tensor in tensors_of(w)))
    a, b = fp4.nn.Linear(w, bias), fp4.nn.Linear(w, bias)
    x = torch.randn(3, HIDDEN, device=device).half()
    before = b(x)
    a.load_state_dict(other.state_dict())
    assert torch.equal(a(x), other(x))
    assert torch.equal(b(x), before)
    assert torch.equal(fp4.gemm(x, w, bias=bias), before)
    assert_same_bits(w, w_before)


def test_experts_made_from_one_weight(device):
    other = random_experts("16bit", device)
    layer = fp4.nn.Experts(other.up_proj.weight, other.up_proj.weight, other.down_proj.weight)
    inputs = torch.randn(7, HIDDEN, device=device).half(), *random_routing(7, device)
    before = other(*inputs)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(*inputs), before)
    assert torch.equal(other(*inputs), before)


def test_experts_made_from_one_expanded_matrix():
    other = random_experts("16bit", "cpu")
    stacks = []
    for projection in (other.gate_proj, other.up_proj, other.down_proj):
        parts = tensors_of(projection.weight)
        stacks.append(fp4.NVFP4Tensor(*(part[:1].expand_as(part) for part in parts)))
    layer, inputs = fp4.nn.Experts(*stacks), (torch.randn(7, HIDDEN), *random_routing(7, "cpu"))
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(*inputs), other(*inputs))


@kinds
@pytest.mark.parametrize("assign", [False, True])
def test_a_copy_of_a_state_outlasts_later_loads(device, kind, assign):
    layer, other, inputs = layers_and_inputs(kind, device)
    before, state = layer(*inputs), copy.deepcopy(layer.state_dict())
    for _ in range(2):
        layer.load_state_dict(other.state_dict())
        assert torch.equal(layer(*inputs), other(*inputs))
        layer.load_state_dict(state, assign=assign)
        assert torch.equal(layer(*inputs), before)


@kinds
def test_a_load_keeps_every_address(kind):
    """A captured graph reads them."""
    layer, other, _ = layers_and_inputs(kind, "cpu")
    tensors = [*layer.buffers(), *layer.parameters()]
    layer.load_state_dict(other.state_dict())
    now = [*layer.buffers(), *layer.parameters()]
    assert [tensor.data_ptr() for tensor in now] == [tensor.data_ptr() for tensor in tensors]


def test_a_bad_bias_in_a_parents_state_leaves_the_weight_alone():
    layer, other, inputs = layers_and_inputs("linear", "cpu")
    before, state = layer(*inputs), torch.nn.Sequential(other).state_dict()
    with pytest.raises(RuntimeError, match=r"0\.bias must be"):
        torch.nn.Sequential(layer).load_state_dict(state | {"0.bias": torch.ones(3)})
    assert torch.equal(layer(*inputs), before)


def test_a_load_in_inference_mode_does_not_stop_the_next():
    first, second, inputs = layers_and_inputs("linear", "cpu")
    layer = random_linear("fp4", "cpu", bias=True)
    with torch.inference_mode():
        layer.load_state_dict(first.state_dict())
    layer.load_state_dict(second.state_dict())
    assert torch.equal(layer(*inputs), second(*inputs))


def test_a_held_weight_stays_whole_when_a_state_brings_scales_per_row():
    layer = fp4.nn.Linear(random_weight(32, HIDDEN))
    other = fp4.nn.Linear(fp4.quantize(torch.randn(32, HIDDEN), per_row=True))
    held, before = layer.weight, layer.weight.dequantize()
    layer.load_state_dict(other.state_dict())
    assert torch.equal(held.dequantize(), before)
    assert_same_bits(layer.weight, other.weight)
