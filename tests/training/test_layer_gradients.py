"""The layers' gradients: eagerly, under autocast, with checkpointing, compiled and exported."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import hybrid_fp4 as fp4
from hybrid_fp4.api import validate
from tests.support.gradients import assert_gradients, layer_in_float64
from tests.support.helpers import GATES, relative_error
from tests.support.layers import (
    EXPERTS,
    HIDDEN,
    INNER,
    all_kinds,
    kinds,
    layer_and_inputs,
    modes,
    random_linear,
    random_mlp,
)


def trainable(kind, activations, device, dtype=torch.bfloat16):
    """A layer, its inputs, and all of both that can take a gradient."""
    torch.manual_seed(0)
    layer, (x, *routing) = layer_and_inputs(kind, activations, device)
    leaves = [x.to(dtype).requires_grad_()]
    if routing:
        routing[0][0, 1], routing[0][3, 0] = -1, EXPERTS
        leaves.append(routing[1].requires_grad_())
    for part in layer.modules():
        if isinstance(part, fp4.nn.Linear):
            part.bias = torch.nn.Parameter(torch.randn(part.out_features).to(device))
    return layer, [leaves[0], *routing], leaves + list(layer.requires_grad_().parameters())


def gradients(result, leaves):
    """By `backward`, since reentrant checkpointing refuses `autograd.grad`."""
    result.backward(torch.linspace(-1, 2, result.numel()).view(result.shape).to(result))
    found = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    return found


def assert_same(actual, wanted):
    # On a GPU, the sums for an expert's bias have no fixed order.
    assert all(relative_error(*pair) < 2e-3 for pair in zip(actual, wanted, strict=True))


@modes
@all_kinds
def test_against_float64(kind, activations, device):
    layer, inputs, leaves = trainable(kind, activations, device)
    # On a GPU a hidden value may differ in its last bit, and so in W4A4 by a whole code.
    roundings = 16 if device.type == "cuda" and activations == "fp4" else 3
    assert_gradients(layer(*inputs), layer_in_float64(layer, *inputs), leaves, roundings)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["linear", "mlp", "experts", "ungated"])
def test_other_types(kind, dtype):
    layer, inputs, leaves = trainable(kind, "16bit", "cpu", dtype)
    leaves = leaves[:2] if kind == "ungated" else leaves  # Its biases are bf16.
    assert_gradients(layer(*inputs), layer_in_float64(layer, *inputs), leaves, 3)


@pytest.mark.parametrize("kind", ["clamped", "ungated"])
def test_each_input_of_experts_on_its_own(kind):
    layer, inputs, leaves = trainable(kind, "16bit", "cpu")
    for leaf, wanted in zip(leaves, gradients(layer(*inputs), leaves), strict=True):
        for other in leaves:
            other.requires_grad_(other is leaf)
        assert torch.equal(gradients(layer(*inputs), [leaf])[0], wanted)


def test_experts_with_no_tokens():
    layer, inputs, leaves = trainable("clamped", "16bit", "cpu")
    assert not any(own.any() for own in gradients(layer(*(part[:0] for part in inputs)), leaves))


def test_one_bias_for_all_experts_still_trains():
    layer, inputs, _ = trainable("experts", "16bit", "cpu")
    layer.down_proj_bias = torch.nn.Parameter(torch.randn(HIDDEN))
    assert_gradients(layer(*inputs), layer_in_float64(layer, *inputs), [layer.down_proj_bias])


@pytest.mark.parametrize("autocast", [None, torch.float16], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_frozen_linear_gives_the_bits_of_inference(dtype, autocast, device):
    layer = random_linear("16bit", device, bias=True)
    for shape in [(HIDDEN,), (0, HIDDEN), (2, 3, HIDDEN), (2, 3, 2 * HIDDEN)]:
        x = torch.randn(shape).to(device, dtype).requires_grad_()
        rows = x[..., :HIDDEN]
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            result, wanted = layer(rows), layer(rows.detach())
        assert result.dtype is wanted.dtype and torch.equal(result, wanted)
        if x.numel():
            assert_gradients(result.mul_(2), 2 * layer_in_float64(layer, rows), [x], 3)


def test_a_frozen_linear_checks_each_signature_once(monkeypatch):
    layer, x = random_linear("16bit", "cpu"), torch.randn(11, HIDDEN).bfloat16().requires_grad_()
    first, checked, check = layer(x), [], validate.check_call
    monkeypatch.setattr(validate, "check_call", lambda call: checked.append(call) or check(call))
    assert torch.equal(layer(x), first) and not checked
    with pytest.raises(ValueError, match=rf"x must be \[..., {HIDDEN}\]"):
        layer(x[:, 16:])
    with pytest.raises(TypeError, match="x must be a tensor of"), torch.autocast("cpu"):
        layer(x.double())
    layer.bias = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    with pytest.raises(ValueError, match="bias must be"):
        layer(x)


def test_a_parameter_as_the_input_of_w4a4():
    layer, x = random_linear("fp4", "cpu"), torch.nn.Parameter(torch.randn(7, HIDDEN))
    assert_gradients(layer(x), layer_in_float64(layer, x), [x])


@pytest.mark.parametrize("activation", GATES, ids=str)
def test_a_gate_that_runs_apart_keeps_only_its_two_inputs(activation, device):
    torch.manual_seed(0)
    mlp, x = random_mlp("16bit", device), torch.randn(7, HIDDEN).to(device, torch.float16)
    mlp.activation, saved, pair = activation, [], []
    for part in (mlp.gate_proj, mlp.up_proj):
        part.register_forward_hook(lambda module, inputs, output: pair.append(output))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = mlp(x.requires_grad_())
    assert [t.data_ptr() for t in saved if t.shape == (7, INNER)] == [t.data_ptr() for t in pair]
    wanted = layer_in_float64(mlp, x)
    assert relative_error(result, wanted) < 2e-3
    assert_gradients(result, wanted, [x], 4)


@modes
@kinds
def test_autocast(kind, activations, device):
    layer, (x, *routing), leaves = trainable(kind, activations, device, torch.float32)
    wanted = gradients(layer(x.half(), *routing), leaves)
    with torch.autocast(device.type, torch.float16):
        result = layer(x, *routing)
    # A backward pass inside another autocast must keep the forward pass's types.
    with torch.autocast(device.type, torch.bfloat16):
        assert_same(gradients(result, leaves), wanted)


@modes
@kinds
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(kind, activations, use_reentrant):
    layer, inputs, leaves = trainable(kind, activations, "cpu")
    actual = gradients(checkpoint(layer, *inputs, use_reentrant=use_reentrant), leaves)
    assert all(map(torch.equal, actual, gradients(layer(*inputs), leaves)))


@pytest.mark.parametrize(("kind", "activations"), [("mlp", "fp4"), ("clamped", "16bit")])
def test_compiled(kind, activations, device):
    # On the CPU, inductor would add only the time of a C++ compiler.
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    layer, inputs, leaves = trainable(kind, activations, device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for tokens in (7, 4):
        own = [part[:tokens].detach().requires_grad_(part.requires_grad) for part in inputs]
        leaves[: len(own[::2])] = own[::2]
        result, wanted = compiled(*own), layer(*own)
        assert torch.equal(result, wanted)
        assert_same(gradients(result, leaves), gradients(wanted, leaves))


def test_compiled_with_one_weight_and_one_bias_on_both_sides():
    layer, (x,), leaves = trainable("linear", "16bit", "cpu")
    b = fp4.quantize(layer.weight.dequantize())

    def gate(x, bias):
        return fp4.dual_gemm(x, b, b, bias=(bias, bias))

    compiled = torch.compile(gate, fullgraph=True, backend="aot_eager")
    assert_same(*(gradients(run(x, layer.bias), leaves) for run in (compiled, gate)))


@pytest.mark.parametrize(("kind", "activations"), [("mlp", "fp4"), ("experts", "16bit")])
def test_exported(kind, activations):
    layer, inputs, leaves = trainable(kind, activations, "cpu")
    exported = torch.export.export(layer, tuple(inputs)).module()
    assert_same(*(gradients(run(*inputs), leaves[:1]) for run in (exported, layer)))


@all_kinds
def test_a_tracer_sees_the_backward_pass_as_a_sound_op(kind):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.name() == "hybrid_fp4::gradients":
                calls.append((function, args))
            return function(*args, **kwargs or {})

    layer, inputs, leaves = trainable(kind, "16bit", "cpu")
    calls, wanted = [], gradients(layer(*inputs), leaves)
    with Recorder():
        assert_same(gradients(layer(*inputs), leaves), wanted)
    torch.library.opcheck(*calls[-1], test_utils=("test_schema", "test_faketensor"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mlp", "clamped"])
def test_the_backward_pass_never_waits_for_the_gpu(kind):
    layer, inputs, leaves = trainable(kind, "16bit", "cuda")
    result = layer(*inputs)
    seed = torch.randn_like(result)
    wanted = torch.autograd.grad(result, leaves, seed, retain_graph=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = torch.autograd.grad(result, leaves, seed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, wanted)
