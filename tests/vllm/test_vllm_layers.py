"""The part of the vLLM plug-in that needs no vLLM. `in_vllm/` tests the rest."""

import contextlib
import sys
import types

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import hybrid_fp4 as fp4
from hybrid_fp4.checkpoint import w4a4
from hybrid_fp4.checkpoint.quant_config import DYNAMIC_INPUTS, read_scheme
from hybrid_fp4.dispatch import runners
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, INPUT_SCALE
from hybrid_fp4.vllm import plugin
from hybrid_fp4.vllm.layers import Window
from hybrid_fp4.vllm.options import read_options
from hybrid_fp4.vllm.overwriting import overwrite
from hybrid_fp4.vllm.unfused import UnfusedExperts
from tests.support import served
from tests.support.helpers import CLAMPED, captured, relative_error
from tests.support.layers import assert_close, random_routing
from tests.support.served import MODELOPT, builder, merged

COMPRESSED = read_scheme({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"})
HIDDEN, EXPERTS = 64, 4


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@contextlib.contextmanager
def as_while_loading():
    """vLLM makes the model's type the default while it builds layers."""
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def stacked(stacks, scheme=MODELOPT, device="cpu"):
    """`w13` and `w2`."""

    def stack(projections):
        each = [merged(parts, scheme, device) for parts in zip(*projections, strict=True)]
        return {part: torch.stack([matrix[part] for matrix in each]) for part in each[0]}

    return stack(stacks[:-1]), {part: t.squeeze(1) for part, t in stack(stacks[-1:]).items()}


def inputs(tokens, k, device):
    return torch.randn(tokens, k).bfloat16().to(device)


@pytest.mark.parametrize(
    ("mode", "scheme", "k"), [("16bit", COMPRESSED, 64), ("fp4", MODELOPT, 48)], ids=["a16", "a4"]
)
def test_merged_parts_keep_their_global_scales(device, mode, scheme, k):
    widths = [64, 24, 24]
    parts, x = served.random_parts(widths, k), inputs(5, k, device)
    bias = torch.randn(sum(widths)).bfloat16()
    with as_while_loading():
        layer = builder(mode, scheme).linear(merged(parts, scheme, device), widths, Window(0, k))
    assert layer.linear.in_features == 64
    wanted = served.linear_result(x, parts, mode) + bias
    y = layer(x, bias.to(device)).cpu()
    for part, wanted_part in zip(y.split(widths, 1), wanted.split(widths, 1), strict=True):
        assert_close(part, wanted_part, 0.51)


@pytest.mark.parametrize("mode", ["16bit", "fp4"])
def test_gate_and_up_as_one_gemm(device, mode):
    parts, x = served.random_parts([40, 40], 48), inputs(5, 48, device)
    bias = torch.randn(80).bfloat16()
    with as_while_loading():
        layer = builder(mode).linear(merged(parts, device=device), [40, 40], Window(0, 48), "silu")
    gate, up = (served.linear_result(x, parts, mode) + bias).chunk(2, 1)
    assert_close(layer(x, bias.to(device)).cpu(), torch.nn.functional.silu(gate) * up, 1)
    # `warmup` calls the inner layer, which must therefore ask for the same kernels.
    with runners.noting_problems() as noted:
        layer(x)
        layer.linear(inputs(5, 64, device))
    assert len(noted) == 2 and noted[0] == noted[1]


@pytest.mark.parametrize("mode", ["16bit", "fp4"])
def test_new_weights_take_the_old_addresses(device, mode):
    """The old parts agree on their global scale, and the new ones do not."""
    old_parts = [fp4.quantize(torch.randn(8, 32), 0.01) for _ in range(2)]
    parts, x = served.random_parts([8, 8], 32), inputs(3, 32, device)
    layer, new = (
        builder(mode).linear(merged(given, MODELOPT, device, scale), [8, 8], Window(0, 32))
        for given, scale in ((old_parts, 1.0), (parts, served.INPUT_SCALE))
    )
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    graph, y = captured(lambda: layer(x)) if x.is_cuda else (None, None)
    overwrite(layer, new, "the.layer")
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]
    if graph:
        graph.replay()
    assert_close((y if graph else layer(x)).cpu(), served.linear_result(x, parts, mode), 0.51)


@pytest.mark.parametrize("change", ["global scale for each row", "dynamic scales"])
def test_new_weights_that_would_need_other_launches_change_nothing(change):
    def build(weight, input_scale):
        return fp4.nn.Linear(weight, input_scale=input_scale, activations="fp4")

    layer, x = build(fp4.quantize(torch.randn(8, 32)), 0.01), inputs(3, 32, "cpu")
    by_row, before = "row" in change, layer(x)
    new = build(fp4.quantize(torch.randn(8, 32), per_row=by_row), 0.01 * by_row)
    with pytest.raises(fp4.UnsupportedError, match=change):
        overwrite(layer, new, "the.layer")
    assert torch.equal(layer(x), before)


def test_padding_rows_give_zeros():
    parts = [fp4.quantize(torch.randn(8, 32), 0.01) for _ in range(3)]
    tensors, x = merged(parts), inputs(3, 32, "cpu")
    tensors[GLOBAL_SCALE][2] = tensors[INPUT_SCALE][2] = torch.nan
    layer = builder("auto").linear(tensors, [8, 8], Window(0, 32))
    assert_close(layer(x)[:, :16], served.linear_result(x, parts[:2]), 0.51)
    assert layer(x)[:, 16:].tolist() == [[0] * 8] * 3


@pytest.mark.parametrize(("k", "ranks"), [(48, 2), (80, 4)])
def test_ranks_that_share_a_block_add_up_to_the_whole(device, k, ranks):
    parts, x = served.random_parts([112], k), inputs(5, k, device)
    for start in range(0, k, k // ranks):
        window, tensors = Window(start, start + k // ranks), merged(parts, device=device)
        first, end = window.blocks.start, window.blocks.stop
        tensors[CODES] = tensors[CODES][:, first * 8 : end * 8]
        tensors[BLOCK_SCALES] = tensors[BLOCK_SCALES][:, first:end]
        y = builder().linear(tensors, [112], window)(x[:, start : window.stop])
        own = torch.zeros_like(x)
        own[:, start : window.stop] = x[:, start : window.stop]
        assert_close(y.cpu(), served.linear_result(own, parts), 0.51)


@pytest.mark.parametrize(
    ("mode", "scheme", "activation"),
    [("16bit", COMPRESSED, CLAMPED), ("16bit", MODELOPT, "relu2"), ("fp4", MODELOPT, "silu")],
    ids=["clamped", "no gate", "a4"],
)
def test_experts_with_padding_and_biases(device, mode, scheme, activation):
    gated, inner = activation != "relu2", 48
    stacks = served.random_stacks(EXPERTS, HIDDEN, inner, gated)
    biases = [torch.randn(EXPERTS, stack[0].shape[0]).bfloat16() for stack in stacks]
    with as_while_loading():
        layer = builder(mode, scheme).experts(
            *stacked(stacks, scheme, device),
            (torch.cat(biases[:-1], 1).to(device), biases[-1].to(device)),
            None,
            activation=activation,
        )
    assert layer.experts.down_proj.weight.shape == (EXPERTS, HIDDEN, 64)
    x, routing = inputs(9, HIDDEN, device), random_routing(9, device, EXPERTS)
    wanted = served.experts_result(x, *routing, stacks, activation, biases, mode)
    if mode == "16bit":
        assert_close(layer(x, *routing).cpu(), wanted, 2)
    else:  # One value on the other side of a tie moves a quantized row by a whole code.
        assert relative_error(layer(x, *routing).cpu(), wanted) < 0.02


@pytest.mark.parametrize("mode", ["16bit", "fp4"])
def test_the_steps_that_lora_needs_give_what_the_whole_layer_does(device, mode):
    stacks = served.random_stacks(EXPERTS, HIDDEN, 48)
    own = stacked([stack[1::2] for stack in stacks], device=device)
    layer = builder(mode).experts(*own, None, torch.tensor([-1, 0, -1, 1], dtype=torch.int32))
    steps = UnfusedExperts(layer, 48)
    steps.warm_up(32, torch.bfloat16)
    x, (index, weights) = inputs(9, HIDDEN, device), random_routing(9, device, EXPERTS)
    rows = steps.down(steps.activate(steps.gate_and_up(x, index)), index, weights)
    assert not rows[index % 2 == 0].any()
    assert relative_error(rows.sum(1), layer(x, index, weights)) < (0.05 if mode == "fp4" else 0.01)


@pytest.mark.parametrize("tokens", [3, 90])
@pytest.mark.parametrize(
    ("held", "ops"), [([0, 1], []), ([1, 2], ["sub"]), ([2, 3], ["sub"]), ([1, 3], ["index"])]
)
def test_a_rank_adds_only_its_own_experts(device, tokens, held, ops):
    stacks = served.random_stacks(EXPERTS, HIDDEN, 32)
    own = stacked([[stack[expert] for expert in held] for stack in stacks], device=device)
    expert_map = [held.index(expert) if expert in held else -1 for expert in range(EXPERTS)]
    layer = builder().experts(*own, None, torch.tensor(expert_map, dtype=torch.int32))
    x, (index, weights) = inputs(tokens, HIDDEN, device), random_routing(tokens, device, EXPERTS)
    index[-2], index[-1] = -1, EXPERTS
    y, is_held = layer(x, index.int(), weights).cpu(), (index == held[0]) | (index == held[1])
    assert_close(y, served.experts_result(x, index.where(is_held, -1), weights, stacks), 2)
    assert not y[-2:].any()
    nodes = make_fx(lambda picks: layer.local(picks))(index).graph.nodes
    assert [n.target.overloadpacket.__name__ for n in nodes if n.op == "call_function"] == ops


@pytest.mark.gpu
def test_in_a_cuda_graph_after_warmup(monkeypatch):
    """Capturing fails if the host waits for the GPU. The compilers are gone after the warmup."""
    import triton

    from hybrid_fp4.ptx_kernels.runtime import compiler

    widths, tokens = [64, 24, 24], 5
    parts, stacks = served.random_parts(widths, 48), served.random_stacks(EXPERTS, HIDDEN, 48)
    own = stacked([stack[:2] for stack in stacks], device="cuda")
    with as_while_loading():
        linear = builder().linear(merged(parts, device="cuda"), widths, Window(0, 48))
        experts = builder().experts(*own, None, torch.tensor([0, 1, -1, -1], dtype=torch.int32))
        for layer in (linear, experts):
            fp4.warmup(layer, 8, dtype=torch.bfloat16, top_k=3)
    monkeypatch.setattr(compiler, "_run_nvrtc", None)
    monkeypatch.setattr(triton, "compile", None)

    def draw():
        index, weights = random_routing(tokens, "cuda", EXPERTS)
        return inputs(tokens, 48, "cuda"), inputs(tokens, HIDDEN, "cuda"), index.int(), weights

    a, x, index, weights = held = draw()
    bias = torch.randn(sum(widths)).bfloat16().cuda()
    graph, (y, mixed) = captured(lambda: (linear(a, bias), experts(x, index, weights)))
    for _ in range(2):
        for tensor, new in zip(held, draw(), strict=True):
            tensor.copy_(new)
        y.fill_(torch.nan)
        mixed.fill_(torch.nan)
        graph.replay()
        assert_close(y.cpu(), served.linear_result(a, parts) + bias.cpu(), 0.51)
        wanted = served.experts_result(x, index.where(index < 2, -1), weights, stacks)
        assert_close(mixed.cpu(), wanted, 2)


@pytest.mark.parametrize("activation", [None, "silu"])
def test_a_padded_linear_is_traced_whole(activation):
    parts = served.random_parts([16, 16], 48)
    layer = builder("fp4").linear(merged(parts), [16, 16], Window(0, 48), activation)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (inputs(3, 48, "cpu"), inputs(7, 48, "cpu")):
        assert torch.equal(compiled(x), layer(x))


def test_layers_of_one_shape_share_a_graph_of_one_op(device):
    graphs, x = [], inputs(3, 32, device)
    compiled = torch.compile(
        lambda layer, x: layer(x), fullgraph=True, backend=lambda g, _: graphs.append(g) or g
    )
    for _ in range(2):
        parts = served.random_parts([8, 8], 32)
        layer = builder().linear(merged(parts), [8, 8], Window(0, 32)).to(device)
        assert_close(compiled(layer, x).cpu(), served.linear_result(x, parts), 0.51)
    (graph,) = graphs
    calls = [node.target for node in graph.graph.nodes if node.op.startswith("call")]
    assert calls == [torch.ops.hybrid_fp4.rank_linear.default]


def test_a_global_scale_for_each_row_does_not_change_what_is_launched():
    parts = served.random_parts([8, 8], 32), served.random_parts([16], 32)
    with runners.noting_problems() as noted:
        for given in parts:
            widths = [part.shape[0] for part in given]
            builder().linear(merged(given), widths, Window(0, 32))(inputs(1, 32, "cpu"))
    assert len(noted) == 2 and noted[0] == noted[1]


def test_experts_follow_new_input_scales(device):
    w13, w2 = stacked(served.random_stacks(EXPERTS, HIDDEN, 32), device=device)
    layer = builder("fp4").experts(w13, w2, None, None)
    given = inputs(3, HIDDEN, device), *random_routing(3, device, EXPERTS)
    before = layer(*given)
    w13[INPUT_SCALE][1, 0], w2[INPUT_SCALE][2] = 0.007, 0.011
    overwrite(layer, new := builder("fp4").experts(w13, w2, None, None), "the.layer")
    assert torch.equal(layer(*given), new.experts(*given))
    assert not torch.equal(layer(*given), before)


def test_experts_refuse_an_input_of_another_width():
    layer = builder().experts(*stacked(served.random_stacks(EXPERTS, HIDDEN, 32)), None, None)
    with pytest.raises(ValueError, match=rf"hidden_states must be \[\.\.\., {HIDDEN}\]"):
        layer(inputs(3, 32, "cpu"), *random_routing(3, "cpu", EXPERTS))


@pytest.mark.parametrize(
    ("wanted", "lacking", "weight_only", "dynamic", "result"),
    [
        ("auto", 0, False, False, "fp4"),
        ("16bit", 1, False, False, "16bit"),
        ("auto", 2, False, False, "16bit"),
        ("fp4", 0, True, False, "16bit"),
        ("auto", 2, True, True, "fp4"),
        ("auto", 1, False, True, "fp4"),
        ("auto", 2, True, ["the.layer"], "fp4"),
        ("fp4", 2, True, ["another.layer"], "16bit"),
        ("auto", 1, False, False, None),
        ("fp4", 2, False, False, None),
    ],
)
def test_the_mode_on_a_gpu_with_fp4_cores(
    monkeypatch, wanted, lacking, weight_only, dynamic, result
):
    monkeypatch.setattr(w4a4, "target_of", lambda _: types.SimpleNamespace(has_fp4_cores=True))
    tensors = merged(served.random_parts([8, 8], 32))
    tensors[INPUT_SCALE][:lacking] = torch.nan
    scheme = read_scheme({"quant_algo": "NVFP4", DYNAMIC_INPUTS: dynamic})
    refusal = pytest.raises(ValueError, match=r"lacks input_scale of the\.layer")
    with contextlib.nullcontext() if result else refusal:
        layer = builder(wanted, scheme, weight_only, True).linear(tensors, [8, 8], Window(0, 32))
        assert (layer.linear.activations, layer.linear.allow_fp8) == (result, True)


def test_dynamic_experts_take_the_input_scales_that_some_have():
    stacks = served.random_stacks(EXPERTS, HIDDEN, 32)
    w13, w2 = stacked(stacks)
    w2[INPUT_SCALE][0] = torch.nan
    scheme = read_scheme({"quant_algo": "W4A16_NVFP4", DYNAMIC_INPUTS: ["the.layer"]})
    assert read_options({"hybrid_fp4": {"activations": "fp4"}}, scheme).activations == "fp4"
    layer = builder("fp4", scheme, weight_only=True).experts(w13, w2, None, None).experts
    assert layer.down_proj.input_scale.tolist() == pytest.approx([served.INPUT_SCALE] * EXPERTS)


@pytest.mark.parametrize("part", [CODES, BLOCK_SCALES, GLOBAL_SCALE])
def test_a_tensor_that_was_never_loaded_is_named(part):
    tensors = merged(served.random_parts([8], 64), COMPRESSED)
    tensors[part] = builder().unfilled((8, 64), [1])[part]
    with pytest.raises(ValueError, match=rf"{COMPRESSED.names[part]} of the\.layer"):
        builder(scheme=COMPRESSED).linear(tensors, [8], Window(0, 64))


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"activation": "fp4"}, ValueError, "takes activations and allow_fp8"),
        ("fp4", ValueError, "takes activations and allow_fp8"),
        ({"activations": "w4a4"}, ValueError, "auto, 16bit, fp4"),
        ({"allow_fp8": "yes"}, TypeError, "True or False"),
        ({"activations": "fp4"}, fp4.UnsupportedError, "weight-only"),
    ],
)
def test_bad_options(given, error, message):
    with pytest.raises(error, match=message):
        read_options({"hybrid_fp4": given}, read_scheme({"quant_algo": "W4A16_NVFP4"}))


def test_the_entry_point_is_harmless_in_a_vllm_with_no_registry(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    plugin.register()
    assert "hybrid_fp4.vllm.configs" not in sys.modules
