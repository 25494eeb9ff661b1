"""vLLM's layer classes with our methods and kernels, eagerly and in CUDA graphs."""

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import linear

from hybrid_fp4.core import fp8
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import plan, precompile, registry, runners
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
from tests.support.helpers import captured, relative_error
from tests.support.layers import TOP_K, assert_close, random_routing

TOKENS, K, QKV = 7, 256, [128, 32, 32]

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("process_group")]
exporters = pytest.mark.parametrize("exporter", ["modelopt", "compressed-tensors"])
modes = pytest.mark.parametrize("mode", ["16bit", "fp4"])


def results(call, draw):
    """Inputs on the CPU, and what `call` makes of them: in two replays of a graph, then eagerly.

    The capture comes first, so it has only the warmup of loading to rely on. It fails if the host
    waits for the GPU, and the compilers are gone.
    """
    held = [tensor.cuda() for tensor in draw()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hybrid_fp4.ptx_kernels.runtime.compiler._run_nvrtc", None)
        patch.setattr("triton.compile", None)
        graph, replayed = captured(lambda: call(*held))
    found = []
    for is_eager in (False, False, True):
        inputs = draw()
        for tensor, new in zip(held, inputs, strict=True):
            tensor.copy_(new)
        if not is_eager:
            replayed.fill_(torch.nan)
            graph.replay()
        found.append((*inputs, (call(*held) if is_eager else replayed).to("cpu", copy=True)))
    return found


def tokens(k):
    return torch.randn(TOKENS, k).bfloat16()


def linear_results(layer, k):
    return results(lambda x: layer(x)[0], lambda: [tokens(k)])


def merged_qkv(exporter, parts, **options):
    with on_rank(**options):
        with torch.device("cuda"):
            config = config_of(exporter)
            layer = linear.QKVParallelLinear(K, 32, 4, 1, bias=False, quant_config=config)
        return fill(layer, parts, "qkv")


def moe_results(exporter, stacks, mode, allow_fp8=False):
    """Of the whole layer, with vLLM's router. Each result comes with its float64 value."""
    with on_rank(activations=mode, allow_fp8=allow_fp8) as engine:
        with torch.device("cuda"):
            runner = build_experts(config_of(exporter), stacks[0][0].shape[0], renormalize=True)
        fill_experts(runner, stacks)
    with set_forward_context(None, engine, num_tokens=TOKENS):
        found = results(runner, lambda: [tokens(HIDDEN), torch.randn(TOKENS, EXPERTS)])
    for x, logits, y in found:
        top, index = logits.double().topk(TOP_K)
        yield y, served.experts_result(x, index, top.softmax(-1), stacks, mode=mode)


@pytest.fixture
def fp8_kernels_first(monkeypatch):
    """Where they are allowed. The dispatcher would take them only for far larger GEMMs."""
    if not target_of(default_device()).has_fp8_cores:
        pytest.skip("needs FP8 tensor cores")

    def choices(problem, target, backend):
        for name in ("ptx", "triton"):
            able = registry.candidates(name, problem, target)
            yield from (plan.Choice(kernel, "") for kernel in able if kernel.rounds_to_fp8)
        yield from plan.choices(problem, target, backend)

    monkeypatch.setattr(runners, "choices", choices)
    monkeypatch.setattr(precompile, "choices", choices)
    monkeypatch.setattr(runners, "moe_gemv_for", lambda *_: None)  # The GEMVs never round.
    runners.forget()
    yield
    runners.forget()


@exporters
@modes
def test_merged_q_k_and_v(exporter, mode):
    parts = served.random_parts(QKV, K)
    for x, y in linear_results(merged_qkv(exporter, parts, activations=mode), K):
        wanted = served.linear_result(x, parts, mode)
        for part, wanted_part in zip(y.split(QKV, 1), wanted.split(QKV, 1), strict=True):
            assert_close(part, wanted_part, 0.51)


@modes
def test_a_row_parallel_layer_with_a_bias(mode):
    parts, bias = served.random_parts([32], K), torch.randn(32).bfloat16()
    with on_rank(activations=mode):
        with torch.device("cuda"):
            layer = linear.RowParallelLinear(K, 32, quant_config=config_of("modelopt"))
        layer.bias.copy_(bias)
        fill(layer, parts)
    for x, y in linear_results(layer, K):
        assert_close(y, served.linear_result(x, parts, mode) + bias, 0.51)


def test_a_rank_that_begins_inside_a_block():
    parts = served.random_parts([32], 48)
    with on_rank(1, 2, activations="16bit"):
        with torch.device("cuda"):
            layer = linear.RowParallelLinear(48, 32, False, quant_config=config_of("modelopt"))
        layer.reduce_results = False
        fill(layer, parts)
    for x, y in linear_results(layer, 24):
        assert_close(y, served.linear_result(torch.cat([0 * x, x], 1), parts), 0.51)


@exporters
@modes
def test_experts(exporter, mode):
    for y, wanted in moe_results(exporter, served.random_stacks(EXPERTS, HIDDEN, 96), mode):
        # In W4A4, one hidden value on the other side of a tie moves by a whole code.
        assert_close(y, wanted, 2 if mode == "16bit" else 8)
        assert relative_error(y, wanted) < 0.02


def test_a_rank_adds_only_its_own_experts():
    stacks = served.random_stacks(EXPERTS, HIDDEN, 96)
    with on_rank(1, 2, True, activations="16bit"):
        with torch.device("cuda"):
            runner = build_experts(config_of("modelopt"), 96)
        layer = fill_experts(runner, stacks)

    def draw():
        index, weights = random_routing(TOKENS, "cpu", EXPERTS)
        index[-1] = -1
        return tokens(HIDDEN), weights, index.int()

    for x, weights, index, y in results(layer.forward_modular, draw):
        assert_close(y, served.experts_result(x, index.where(index >= 2, -1), weights, stacks), 2)
        assert not y[-1].any()


@pytest.mark.usefixtures("fp8_kernels_first")
def test_merged_q_k_and_v_in_fp8():
    parts = served.random_parts(QKV, K)
    for x, y in linear_results(
        merged_qkv("modelopt", parts, activations="16bit", allow_fp8=True), K
    ):
        a = fp8.rounded_tokens(x, slice(0, TOKENS))
        for part, weight in zip(y.split(QKV, 1), parts, strict=True):
            assert_close(part, a @ fp8.rounded_weights(weight, slice(0, part.shape[1])).T, 0.75)
        assert 0.02 < relative_error(y, served.linear_result(x, parts)) < 0.05


@pytest.mark.usefixtures("fp8_kernels_first")
def test_experts_in_fp8():
    stacks = served.random_stacks(EXPERTS, HIDDEN, 96)
    for y, wanted in moe_results("modelopt", stacks, "16bit", allow_fp8=True):
        assert_close(y, wanted, 20)
        assert 0.015 < relative_error(y, wanted) < 0.1
