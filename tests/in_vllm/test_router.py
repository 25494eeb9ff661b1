"""vLLM's router on our kernels. On a CPU those are the reference."""

from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear

from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.vllm import router, whole_model
from tests.in_vllm.layers import EXPERTS, HIDDEN, build_experts, config_of, on_rank
from tests.support import served

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.fixture
def prepared(monkeypatch):
    monkeypatch.setattr(whole_model, "_is_on_hopper", lambda: True)
    # On a CPU, vLLM has one router for all ways to choose.
    platform = mock.Mock(wraps=router_factory.current_platform, is_cpu=lambda: False)
    monkeypatch.setattr(router_factory, "current_platform", platform)

    def prepare(bias=False, **options):
        with on_rank() as engine:
            gate = GateLinear(HIDDEN, EXPERTS, bias=bias)
            runner = build_experts(config_of("modelopt"), 32, gate=gate, **options)
            whole_model.prepare(torch.nn.Sequential(runner), engine)
        for parameter in gate.parameters():
            parameter.data.normal_()
        gate.cpu_linear = torch.nn.functional.linear
        return runner

    return prepare


@pytest.fixture
def calls(monkeypatch):
    names = []
    for name in ("router_logits", "softmax_top_k"):
        served.watch(monkeypatch, helper_kernels, name, names.append)
    return names


@pytest.mark.parametrize("renormalize", [False, True])
def test_few_tokens_are_routed_by_us(prepared, calls, monkeypatch, renormalize):
    is_padding = torch.tensor([False] * 4 + [True])
    monkeypatch.setattr(router, "get_moe_padding_mask", lambda tokens: is_padding[:tokens])
    runner, x = prepared(renormalize=renormalize), torch.randn(5, HIDDEN).bfloat16() / 8
    assert calls == ["router_logits", "softmax_top_k"]  # Ahead of the first request.
    calls.clear()
    logits, _ = runner.gate(x)
    weights, index = runner.router.select_experts(x, logits, torch.int64)
    assert calls == ["router_logits", "softmax_top_k"]
    torch.testing.assert_close(logits, (x.double() @ runner.gate.weight.double().T).bfloat16())
    shares, picks = logits[:4].double().softmax(1).topk(3)
    wanted = shares / shares.sum(1, keepdim=True) if renormalize else shares
    assert index.dtype == torch.int64
    assert index.tolist() == [*picks.tolist(), [-1] * 3]
    torch.testing.assert_close(weights[:4], wanted.float())


def test_logits_may_lie_column_by_column(prepared):
    """vLLM refuses picks that are not contiguous."""
    logits = torch.randn(EXPERTS, 5).T
    _, index = prepared().router.select_experts(None, logits)
    assert index.tolist() == logits.topk(3).indices.tolist()


@pytest.mark.parametrize(("bias", "tokens"), [(True, 5), (False, 4096)])
def test_a_bias_or_many_tokens_keep_the_gemm_of_vllm(prepared, calls, bias, tokens):
    gate, x = prepared(bias).gate, torch.randn(tokens, HIDDEN).bfloat16()
    calls.clear()
    assert torch.equal(gate(x)[0], torch.nn.functional.linear(x, gate.weight, gate.bias))
    assert not calls


@pytest.mark.parametrize(
    "options",
    [
        {"scoring_func": "sigmoid"},
        {"e_score_correction_bias": torch.zeros(EXPERTS)},
        {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 2},
    ],
)
def test_other_ways_to_choose_stay_with_vllm(prepared, options):
    assert not isinstance(prepared(**options).router, router.SoftmaxTopK)


@pytest.mark.parametrize("shape", [(257, EXPERTS), (3, 513)])
def test_many_tokens_or_experts_keep_the_choice_of_vllm(prepared, monkeypatch, shape):
    monkeypatch.setattr(router.FusedTopKRouter, "_compute_routing", lambda *_, **__: "vLLM's")
    assert prepared().router._compute_routing(None, torch.zeros(shape), None) == "vLLM's"


def test_no_tokens(prepared):
    runner, x = prepared(), torch.zeros(0, HIDDEN).bfloat16()
    weights, index = runner.router.select_experts(x, runner.gate(x)[0])
    assert weights.shape == index.shape == (0, 3)
