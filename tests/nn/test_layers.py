"""The modules' results against float64, and what they survive."""

import copy
import doctest
import io

import pytest
import safetensors.torch
import torch
from torch.nn.functional import silu

import hybrid_fp4 as fp4
from hybrid_fp4.api import eager
from tests.support.helpers import CLAMPED, bits, captured, relative_error
from tests.support.layers import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    all_kinds,
    as_seen,
    assert_close,
    decoded,
    kinds,
    layer_and_inputs,
    modes,
    random_experts,
    random_linear,
    random_mlp,
    random_routing,
    random_weight,
    unusual_experts,
)


@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_linear(device, activations, dtype, leading):
    layer = random_linear(activations, device, bias=True, input_scale=0.003)
    x = torch.randn(*leading, HIDDEN, dtype=dtype, device=device)
    y = layer(x)
    assert (y.shape, y.dtype) == ((*leading, layer.out_features), dtype)
    wanted = as_seen(x.view(-1, HIDDEN), activations, 0.003) @ decoded(layer).T + layer.bias
    assert_close(y, wanted, 16 if dtype is torch.float32 else 0.51)


@modes
def test_gated_mlp(device, activations):
    torch.manual_seed(0)
    mlp, x = random_mlp(activations, device), torch.randn(9, HIDDEN).half().to(device)
    a = as_seen(x, activations)
    hidden = silu(a @ decoded(mlp.gate_proj).T) * (a @ decoded(mlp.up_proj).T)
    assert_close(mlp(x), as_seen(hidden.half(), activations) @ decoded(mlp.down_proj).T, 2)


@modes
@pytest.mark.parametrize(("tokens", "count"), [(1, 5), (33, 5), (300, 70)])
def test_experts(device, activations, tokens, count):
    torch.manual_seed(0)
    scales = torch.linspace(0.001, 0.004, count)
    layer = random_experts(activations, device, count, input_scales=[scales] * 3)
    x = torch.randn(tokens, HIDDEN).half().to(device)
    index, weights = random_routing(tokens, device, count)
    gate, up, down = (decoded(p)[index] for p in (layer.gate_proj, layer.up_proj, layer.down_proj))
    a = as_seen(x, activations, scales.max())[:, None, :, None]
    hidden = (silu(gate @ a) * (up @ a)).half().view(tokens * TOP_K, -1)
    hidden = as_seen(hidden, activations, scales.max()).view(tokens, TOP_K, -1, 1)
    wanted = ((down @ hidden).squeeze(-1) * weights.unsqueeze(-1)).sum(1)
    y = layer(x, index, weights)
    # One value on the other side of a tie moves a quantized row by a whole code.
    assert_close(y, wanted, 3 if activations == "16bit" else 60)
    assert relative_error(y, wanted) < 2e-3


def test_an_index_that_names_no_expert_adds_nothing(device):
    layer, (x, index, weights) = layer_and_inputs("experts", "16bit", device)
    wanted = layer(x, index[:, :1], weights[:, :1])
    index[:, 1], index[:, 2], weights[:, 1:] = -1, EXPERTS + 2**32, torch.nan
    assert torch.equal(layer(x, index, weights), wanted)


@modes
@all_kinds
def test_no_tokens(device, kind, activations):
    layer, inputs = layer_and_inputs(kind, activations, device)
    assert layer(*(value[:0] for value in inputs)).shape == (0, layer(*inputs).shape[1])


@pytest.mark.parametrize("input_scale", [0.0, 1e-40])
def test_a_layer_that_calibration_never_reached_gets_dynamic_scales(device, input_scale):
    layer = random_linear("fp4", device, input_scale=input_scale)
    x = torch.randn(3, HIDDEN, device=device).half()
    assert_close(layer(x), as_seen(x, "fp4") @ decoded(layer).T, 0.51)


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts", "ungated"])
@pytest.mark.parametrize("outlier", [1e8, torch.nan])
def test_with_no_input_scale_no_row_affects_another(device, kind, outlier):
    layer, (x, *routing) = layer_and_inputs(kind, "fp4", device, scale=None)
    if routing:
        routing[0][0] = -1
    before = layer(x, *routing)
    x[:2] *= outlier
    assert torch.equal(layer(x, *routing)[2:], before[2:])


@pytest.mark.parametrize("unreached", [1.0, 0.0])
def test_an_expert_that_calibration_never_reached_spoils_no_other(device, unreached):
    torch.manual_seed(0)
    exact, x = random_experts("16bit", device), torch.randn(64, HIDDEN).bfloat16().to(device) / 1000
    gate, up, down = (getattr(exact, name).weight for name in ("gate_proj", "up_proj", "down_proj"))
    scales = [torch.tensor([unreached] + [amax / 2688] * 4) for amax in (4e-3, 4e-3, 1e-5)]
    layer = fp4.nn.Experts(gate, up, down, input_scales=scales, activations="fp4")
    routing = random_routing(64, device)
    assert relative_error(layer(x, *routing), exact(x, *routing)) < 0.2


@modes
def test_joined_weights_give_each_parts_result(device, activations):
    parts = [random_linear(activations, device, n, gain=gain) for n, gain in [(130, 9), (24, 0.1)]]
    joined = fp4.nn.Linear(fp4.concat([part.weight for part in parts]), activations=activations)
    x = torch.randn(5, HIDDEN, device=device).half()
    for y, part in zip(joined(x).split([130, 24], -1), parts, strict=True):
        assert_close(y, as_seen(x, activations) @ decoded(part).T, 0.51)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_may_have_the_other_kind_of_global_scale(device, assign):
    plain = random_linear("16bit", device)
    by_row = fp4.nn.Linear(fp4.concat([random_weight(48, HIDDEN, gain=g) for g in (1, 5)]))
    by_row = by_row.to(device)
    assert by_row.state_dict()["weight_scale_2"].shape == (96, 1)
    for source, other in [(plain, by_row), (by_row, plain)]:
        layer = copy.deepcopy(source)
        layer.load_state_dict(other.state_dict(), assign=assign)
        assert torch.equal(decoded(layer), decoded(other))

    experts = random_experts("16bit", device)
    wanted, state = decoded(experts.up_proj), experts.state_dict()
    state["1.up_proj.weight_scale_2"] = state["1.up_proj.weight_scale_2"].expand(96, 1) * 2
    wanted[1] *= 2
    experts.load_state_dict(state, assign=assign)
    assert torch.equal(decoded(experts.up_proj), wanted)


@pytest.mark.parametrize("name", ["gate_proj", "up_proj"])
@pytest.mark.parametrize("compiled", [False, True])
def test_hooks_and_adapters_inside_a_gated_mlp_count(name, compiled):
    torch.manual_seed(0)
    mlp, x = random_mlp("16bit", "cpu", bias=True), torch.randn(5, HIDDEN).half()
    mlp.activation = CLAMPED
    layer, fused, seen = getattr(mlp, name), mlp(x), []

    def run():
        torch.compiler.reset()
        return (torch.compile(mlp, fullgraph=True, backend="eager") if compiled else mlp)(x)

    with layer.register_forward_hook(lambda _, inputs, y: seen.append(y)):
        assert_close(run(), fused, 4)
    assert len(seen) == 1
    assert torch.equal(seen[0], layer(x))
    with layer.register_forward_pre_hook(lambda _, inputs: inputs[0] * torch.nan):
        assert run().isnan().all()
    assert torch.equal(run(), fused)
    setattr(mlp, name, torch.nn.Sequential(layer, torch.nn.Threshold(1e9, torch.nan)))
    assert run().isnan().all()


def test_every_gemm_of_a_layer_is_told_of_allow_fp8(monkeypatch):
    told, runner_for = [], eager.runner_for
    monkeypatch.setattr(
        eager, "runner_for", lambda p, *rest: told.append(p.allow_fp8) or runner_for(p, *rest)
    )
    x, routing = torch.randn(3, HIDDEN), random_routing(3, "cpu")
    for allowed in (False, True):
        random_linear("16bit", "cpu", allow_fp8=allowed)(x)
        random_mlp("16bit", "cpu", allow_fp8=allowed)(x)
        mlp = fp4.nn.GatedMLP(*random_mlp("fp4", "cpu").children(), allow_fp8=allowed)
        mlp(x)
        for gated in (False, True):
            unusual_experts("16bit", "cpu", gated, allow_fp8=allowed)(x, *routing)
        assert (told, mlp.allow_fp8) == ([allowed] * 9, allowed)
        told.clear()


@modes
@kinds
def test_casts_moves_and_copies_keep_every_bit(device, kind, activations):
    layer, inputs = layer_and_inputs(kind, activations, device)
    wanted, state = layer(*inputs), copy.deepcopy(layer.state_dict())
    pickled = io.BytesIO()
    torch.save(layer, pickled)
    for other in (
        torch.nn.Sequential(copy.deepcopy(layer)).half()[0],
        copy.deepcopy(layer).to("cpu", torch.bfloat16).double().type(torch.float16).to(device),
        torch.load(io.BytesIO(pickled.getvalue()), weights_only=False),
    ):
        assert torch.equal(other(*inputs), wanted)
        for key, value in other.state_dict().items():
            assert value.dtype == state[key].dtype
            assert torch.equal(bits(value), bits(state[key]))


@all_kinds
@pytest.mark.parametrize("assign", [False, True])
def test_safetensors_round_trip(device, kind, assign, tmp_path):
    layer, inputs = layer_and_inputs(kind, "fp4", device)
    other, _ = layer_and_inputs(kind, "fp4", device, scale=None)
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "layer")
    state = safetensors.torch.load_file(tmp_path / "layer", str(device))
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(*inputs), layer(*inputs))


def test_the_state_has_modelopts_names_and_row_major_scales():
    codes = torch.randint(256, (130, 24), dtype=torch.uint8)
    scales = torch.randint(127, (130, 3), dtype=torch.uint8)
    weight = fp4.NVFP4Tensor.from_rowmajor(codes, scales, 0.5)
    state = fp4.nn.Linear(weight, torch.zeros(130), input_scale=0.25).state_dict()
    assert set(state) == {"weight", "weight_scale", "weight_scale_2", "input_scale", "bias"}
    assert torch.equal(state["weight"], codes)
    assert torch.equal(state["weight_scale"].view(torch.uint8), scales)
    assert (state["weight_scale_2"].tolist(), state["input_scale"].tolist()) == (0.5, 0.25)
    assert "4.down_proj.weight_scale_2" in random_experts("16bit", "cpu").state_dict()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("down_proj.weight_scale", None),
        ("down_proj.weight_scale", torch.full((64, 6), 0x7F, dtype=torch.uint8)),
        ("down_proj.weight", torch.zeros(64, 96)),
        ("up_proj.weight_scale_2", torch.tensor(-1.0)),
        ("up_proj.pre_quant_scale", torch.ones(64)),
    ],
)
def test_a_bad_state_changes_nothing(key, value):
    layer, inputs = layer_and_inputs("mlp", "16bit", "cpu")
    wanted, state = layer(*inputs), random_mlp("16bit", "cpu", input_scale=1.0).state_dict()
    state = {name: tensor for name, tensor in (state | {key: value}).items() if tensor is not None}
    with pytest.raises(RuntimeError, match=key):
        layer.load_state_dict(state)
    assert torch.equal(layer(*inputs), wanted)


@pytest.mark.parametrize("layer", [fp4.nn.Linear, fp4.nn.GatedMLP, fp4.nn.Experts])
def test_the_example_of_forward_runs(layer):
    (example,) = doctest.DocTestFinder().find(layer.forward, globs={"fp4": fp4, "torch": torch})
    assert example.examples and not doctest.DocTestRunner().run(example).failed


def test_bad_arguments_are_named():
    linear, experts = random_linear("16bit", "cpu"), random_experts("16bit", "cpu")
    x, (index, weights) = torch.zeros(2, HIDDEN), random_routing(2, "cpu")
    w, up, down = linear.weight, experts.up_proj.weight, experts.down_proj.weight
    for error, words, call in [
        (TypeError, "weight must be", lambda: fp4.nn.Linear(x)),
        (ValueError, "weight must be", lambda: fp4.nn.Linear(random_weight(2, 4, 16))),
        (ValueError, "activations", lambda: random_linear("fp8", "cpu")),
        (ValueError, "input_scale", lambda: random_linear("fp4", "cpu", input_scale=-1.0)),
        (ValueError, "down_proj", lambda: fp4.nn.GatedMLP(linear, linear, linear)),
        (ValueError, "input_scale", lambda: fp4.nn.Linear(w, input_scale=torch.ones(96, 1))),
        (TypeError, "allow_fp8", lambda: fp4.nn.Linear(w, allow_fp8="no")),
        (ValueError, "biases must be", lambda: fp4.nn.Experts(up, up, down, biases=x)),
        (ValueError, r"biases\[2\]", lambda: fp4.nn.Experts(up, up, down, biases=(None, None, x))),
        (ValueError, "must be None", lambda: fp4.nn.Experts(None, up, down, input_scales=[1] * 3)),
        (ValueError, "a gate", lambda: fp4.nn.Experts(None, up, down, activation=CLAMPED)),
        (ValueError, "down_proj", lambda: fp4.nn.Experts(None, up, up)),
        (ValueError, "x must be", lambda: linear(x[:, :32])),
        (TypeError, "top_k_index", lambda: experts(x, weights, weights)),
        (ValueError, "top_k_index", lambda: experts(x, index[:1], weights[:1])),
        (ValueError, "top_k_weights", lambda: experts(x, index, weights[:, :1])),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.gpu
@modes
@all_kinds
def test_a_graph_follows_new_inputs_and_weights(kind, activations):
    layer, inputs = layer_and_inputs(kind, activations, "cuda")
    graph, result = captured(lambda: layer(*inputs))
    other, new_inputs = layer_and_inputs(kind, activations, "cuda", scale=0.004)
    layer.load_state_dict(other.state_dict())
    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    graph.replay()
    assert torch.equal(result, other(*new_inputs))


@pytest.mark.gpu
def test_experts_give_the_same_bits_however_their_rows_are_ordered():
    layer = random_experts("16bit", "cuda")
    x, (index, weights) = torch.randn(3000, HIDDEN).half().cuda(), random_routing(3000, "cuda")
    wanted, order = layer(x, index, weights), torch.randperm(3000)
    assert torch.equal(layer(x[order], index[order].int(), weights[order]), wanted[order])


def test_a_pickle_that_shared_far_apart_input_scales_no_longer_does():
    layer = random_experts("fp4", "cpu", input_scales=[torch.tensor([1e-3] * 4 + [1.0])] * 3)
    inputs = torch.randn(9, HIDDEN) * 0.003, *random_routing(9, "cpu")
    wanted = layer(*inputs)
    for projection in layer.children():
        state = projection.__getstate__() | {"calibrated": True}
        del state["_calibrated"]
        vars(projection).clear()
        projection.__setstate__(state)
    assert torch.equal(layer(*inputs), wanted)


def test_experts_take_an_input_scale_that_was_assigned_in_another_type():
    layer = random_experts("fp4", "cpu", input_scales=[2.0**-6] * 3)
    inputs = torch.randn(7, HIDDEN).bfloat16(), *random_routing(7, "cpu")
    wanted = layer(*inputs)
    for projection in (layer.gate_proj, layer.up_proj, layer.down_proj):
        projection.input_scale = projection.input_scale.bfloat16()
    assert torch.equal(layer(*inputs), wanted)
