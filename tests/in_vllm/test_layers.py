"""vLLM's layer classes with our methods, and no engine. Ranks take turns in this one process."""

import types

import pytest
import torch
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    get_and_maybe_dequant_weights,
    kNvfp4DynamicToken,
)
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import current_platform

import hybrid_fp4 as fp4
from hybrid_fp4.vllm import linear_method, moe_method
from tests.in_vllm.layers import (
    EXPERTS,
    HIDDEN,
    build_experts,
    config_of,
    fill,
    fill_experts,
    on_rank,
)
from tests.support import served
from tests.support.helpers import CLAMPED, relative_error
from tests.support.layers import assert_close, random_routing

pytestmark = pytest.mark.usefixtures("process_group")
exporters = pytest.mark.parametrize("exporter", ["modelopt", "compressed-tensors"])


def inputs(k):
    return torch.randn(7, k).bfloat16()


@exporters
@pytest.mark.parametrize("mode", ["16bit", "fp4"])
def test_merged_q_k_and_v_on_two_ranks(exporter, mode):
    """The one head of keys and values goes to both ranks."""
    parts, x = served.random_parts([64, 32, 32], HIDDEN), inputs(HIDDEN)
    q, k, v = served.linear_result(x, parts, mode).split([64, 32, 32], 1)
    for rank in range(2):
        with on_rank(rank, 2, activations=mode):
            options = {"bias": False, "quant_config": config_of(exporter), "prefix": "qkv_proj"}
            layer = fill(linear.QKVParallelLinear(HIDDEN, 32, 2, 1, **options), parts, "qkv")
        y = layer(x)[0]
        for part, wanted in zip(y.split(32, 1), (q.chunk(2, 1)[rank], k, v), strict=True):
            assert_close(part, wanted, 0.51)


def test_a_merged_layer_that_vllm_pads():
    parts, x = served.random_parts([16, 8], HIDDEN), inputs(HIDDEN)
    with on_rank():
        options = {"bias": False, "quant_config": config_of("modelopt"), "padding_size": 8}
        layer = fill(linear.MergedColumnParallelLinear(HIDDEN, [16, 8], **options), parts, (0, 1))
    y = layer.quant_method.apply(layer, x)
    assert_close(y[:, :24], served.linear_result(x, parts), 0.51)
    assert y.shape[1] == 32 and not y[:, 24:].any()


def test_a_head_with_a_padded_vocabulary_on_two_ranks():
    parts, x, results = served.random_parts([100], HIDDEN), inputs(HIDDEN), []
    for rank in range(2):
        with on_rank(rank, 2):
            config = config_of("modelopt", ignore=[])
            head = fill(ParallelLMHead(100, HIDDEN, quant_config=config, prefix="lm_head"), parts)
        results.append(head.quant_method.apply(head, x))
    assert_close(torch.cat(results, 1)[:, :100], served.linear_result(x, parts), 0.51)


@exporters
@pytest.mark.parametrize("k", [128, 96, 48], ids=["64 each", "48 each", "24 each"])
def test_a_row_parallel_layer_with_a_bias(exporter, k):
    parts, x, bias = served.random_parts([32], k), inputs(k), torch.randn(32).bfloat16()
    for rank, columns in enumerate(torch.arange(k).chunk(2)):
        with on_rank(rank, 2, activations="16bit"):
            layer = linear.RowParallelLinear(k, 32, quant_config=config_of(exporter))
            layer.bias.copy_(bias)
            layer.reduce_results = False
            fill(layer, parts)
        own, masked = x[:, columns], torch.zeros_like(x)
        masked[:, columns] = own
        wanted = served.linear_result(masked, parts) + bias * (rank == 0)
        assert_close(layer(own)[0], wanted, 0.51)


@exporters
@pytest.mark.parametrize(
    ("inner", "ranks", "expert_parallel"),
    [(32, 2, True), (96, 2, False), (48, 2, False), (80, 4, False)],
    ids=["expert parallel", "48 each", "24 each", "a rank with nothing"],
)
def test_the_ranks_experts_add_up(exporter, inner, ranks, expert_parallel):
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, inner), inputs(HIDDEN)
    index, weights = random_routing(len(x), "cpu", EXPERTS)
    index, total = index.int(), 0
    for rank in range(ranks):
        with on_rank(rank, ranks, expert_parallel, activations="16bit"):
            layer = fill_experts(build_experts(config_of(exporter), inner), stacks)
        assert layer.nvfp4.experts.num_experts == (EXPERTS // ranks if expert_parallel else EXPERTS)
        total += layer.forward_modular(x, weights, index).double()
    assert_close(total.bfloat16(), served.experts_result(x, index, weights, stacks), 2)


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"activation": "gelu_tanh", "apply_router_weight_on_input": True}, "gelu_tanh"),
        ({"swiglu_limit": 0.5}, fp4.ClampedSwiGLU(0.5)),
        ({"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}, "relu2"),
        (
            {
                "activation": "swigluoai_uninterleave",
                "swiglu_limit": CLAMPED.limit,
                "swiglu_alpha": CLAMPED.alpha,
                "swiglu_beta": CLAMPED.beta,
                "has_bias": True,
            },
            CLAMPED,
        ),
    ],
    ids=["weights on the input", "clamped", "no gate", "biases"],
)
def test_kinds_of_experts(monkeypatch, options, activation):
    # On a CPU, vLLM refuses experts with no gate.
    monkeypatch.setattr(current_platform, "is_xpu", lambda: activation == "relu2")
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, 32, activation != "relu2"), inputs(HIDDEN)
    has_bias = options.get("has_bias", False)
    biases = [torch.randn(EXPERTS, stack[0].shape[0]).bfloat16() * has_bias for stack in stacks]
    with on_rank(activations="16bit"):
        runner = build_experts(config_of("modelopt"), 32, **options)
        layer = fill_experts(runner, stacks, has_bias and biases)
    index, weights = random_routing(len(x), "cpu", EXPERTS)
    on_input = "apply_router_weight_on_input" in options
    wanted = served.experts_result(x, index, weights, stacks, activation, biases, on_input=on_input)
    assert_close(layer.forward_modular(x, weights, index.int()), wanted, 2)


@exporters
def test_experts_in_w4a4(exporter):
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, 32), inputs(HIDDEN)
    with on_rank(activations="fp4"):
        layer = fill_experts(build_experts(config_of(exporter), 32), stacks)
    index, weights = random_routing(len(x), "cpu", EXPERTS)
    y = layer.forward_modular(x, weights, index.int())
    assert relative_error(y, served.experts_result(x, index, weights, stacks, mode="fp4")) < 0.02


@exporters
@pytest.mark.parametrize("gain", [8, 1000], ids=["one scale", "too far apart for one"])
def test_w4a4_does_not_depend_on_the_split_of_the_experts(exporter, gain):
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, 32), inputs(HIDDEN)
    scales = [served.INPUT_SCALE / 3] * (EXPERTS - 1) + [served.INPUT_SCALE / 3 * gain]
    index = torch.arange(len(x), dtype=torch.int32)[:, None] % EXPERTS

    def result(*place):
        with on_rank(*place, activations="fp4"):
            runner = build_experts(config_of(exporter), 32)
            layer = fill_experts(runner, stacks, input_scales=scales)
        assert layer.nvfp4.experts.down_proj.calibrated == (gain == 8)
        return layer.forward_modular(x, torch.ones(len(x), 1), index)

    assert torch.equal(result(0, 2, True) + result(1, 2, True), result())


@exporters
def test_experts_whose_input_scales_are_placeholders(exporter):
    """As in MiniMax M3.1. With a scale of 1, inputs this small would all round to zero."""
    stacks, x = served.random_stacks(EXPERTS, HIDDEN, 32), inputs(HIDDEN) / 4096
    with on_rank(activations="fp4"):
        runner = build_experts(config_of(exporter), 32, qat_activation_key=kNvfp4DynamicToken)
        layer = fill_experts(runner, stacks, input_scales=[1.0] * EXPERTS)
    index, weights = random_routing(len(x), "cpu", EXPERTS)
    y = layer.forward_modular(x, weights, index.int())
    assert 0.02 < relative_error(y, served.experts_result(x, index, weights, stacks)) < 0.3


def test_dsparks_head_gathers_its_rows():
    parts, x = served.random_parts([128], HIDDEN), inputs(HIDDEN)
    with on_rank():
        head = DSparkMarkovHead(128, 128, HIDDEN, "draft", config_of("modelopt", ignore=[]), True)
        fill(head.markov_w2, parts)
    index = torch.rand(len(x), 128).argsort()[:, :5]
    logits, values = x.new_zeros(len(x), 128), x.new_zeros(index.shape)
    found = head.apply_bias_gathered(x, logits, values, index).gather(1, index)
    assert relative_error(found, served.linear_result(x, parts).gather(1, index)) < 0.01


def test_dynamic_layers_follow_the_names_that_a_model_gives_them():
    listed = ["old.q_proj", "old.k_proj", "old.v_proj", "old.gate_proj", "old.out"]
    with on_rank(activations="fp4"):
        config = config_of("modelopt", quant_algo="W4A16_NVFP4", dynamic_input_scales=listed)
        config.packed_modules_mapping = {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        renames = {"orig_to_new_prefix": {"old.": "new."}, "orig_to_new_substr": {".out.": ".o."}}
        config.apply_vllm_mapper(WeightsMapper(**renames))
        for name, mode in {"qkv_proj": "fp4", "gate_up_proj": "16bit", "o": "fp4"}.items():
            options = {"quant_config": config, "prefix": f"new.{name}"}
            layer = linear.ReplicatedLinear(HIDDEN, 8, False, **options)
            assert fill(layer, served.random_parts([8], HIDDEN)).nvfp4.linear.activations == mode


def test_a_layer_holds_its_weight_once_and_is_warmed(monkeypatch):
    warmed = []
    for module in (linear_method, moe_method):
        monkeypatch.setattr(module, "warmup", lambda *args, **named: warmed.append((*args, named)))
    with on_rank(allow_fp8=True):
        dense = linear.ReplicatedLinear(HIDDEN, 8, False, quant_config=config_of("modelopt"))
        fill(dense, served.random_parts([8], HIDDEN))
        runner = build_experts(config_of("modelopt"), 32)
        experts = fill_experts(runner, served.random_stacks(EXPERTS, HIDDEN, 32))
    assert not [*dense.parameters(), *experts.parameters()]
    assert dense.weight is dense.nvfp4.linear.codes
    assert dense.nvfp4.linear.allow_fp8 and experts.nvfp4.experts.allow_fp8
    assert warmed == [
        (dense.nvfp4, 8, {"dtype": torch.bfloat16}),
        (experts.nvfp4, 8, {"dtype": torch.bfloat16, "top_k": 3}),
    ]


def test_latent_attention_reads_the_exact_weight():
    parts = served.random_parts([32], HIDDEN)
    with on_rank(activations="fp4"):
        options = {"quant_config": config_of("modelopt"), "prefix": "self_attn.kv_b_proj"}
        layer = fill(linear.ColumnParallelLinear(HIDDEN, 32, False, **options), parts)
    weight = get_and_maybe_dequant_weights(layer, torch.bfloat16)
    assert_close(weight, parts[0].dequantize(torch.float64), 0.51)


@exporters
def test_dummy_weights(exporter):
    with on_rank(activations="fp4"):
        layer = linear.ReplicatedLinear(HIDDEN, 8, False, quant_config=config_of(exporter))
        for name, parameter in layer.named_parameters():
            initialize_single_dummy_weight(parameter, name=name)
        layer.quant_method.process_weights_after_loading(layer)
    y, _ = layer(inputs(HIDDEN))
    assert y.isfinite().all() and y.any()


def test_other_layers_keep_vllms_methods():
    def method(config, prefix, layer=None):
        layer = layer or linear.ReplicatedLinear(HIDDEN, 8)
        return type(config.get_quant_method(layer, prefix)).__name__

    attention = Attention.__new__(Attention)
    torch.nn.Module.__init__(attention)
    with on_rank() as engine:
        engine.model_config = types.SimpleNamespace(dtype=torch.bfloat16)
        mixed, plain = config_of("families/llama-fp8-attention"), config_of("modelopt")
        assert method(mixed, "model.layers.0.mlp.down_proj") == "HybridFp4Linear"
        assert method(mixed, "model.layers.0.self_attn.o_proj") == "CompressedTensorsLinearMethod"
        assert method(mixed, "attn", attention) == "CompressedTensorsKVCacheMethod"
        assert method(plain, "attn", attention) == "ModelOptKVCacheMethod"
        assert method(plain, "lm_head") == "UnquantizedLinearMethod"
