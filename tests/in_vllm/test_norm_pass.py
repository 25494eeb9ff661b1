"""The compiler pass for the norm, on graphs of vLLM's own ops. On a CPU our op is the reference."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from vllm import ir
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.compilation.passes.ir.clone_elimination import UnsafeCloneEliminationPass
from vllm.config import CompilationConfig, CompilationMode, VllmConfig
from vllm.config.utils import Range

from hybrid_fp4.vllm import norm_pass, whole_model  # noqa: F401  It defines vLLM's MoE op.
from hybrid_fp4.vllm.layers import Window
from tests.support import served

WIDTH, EPSILON = 64, 1e-5
NORMS = torch.ops.vllm_ir
OURS = torch.ops.hybrid_fp4.add_rms_norm.default


@pytest.fixture
def layer():
    parts = served.random_parts([WIDTH], WIDTH)
    return served.builder("16bit").linear(served.merged(parts), [WIDTH], Window(0, WIDTH))


def passed(function, *arguments, run_pass=None):
    """The traced function after the pass, and how often it then calls our op."""
    with ir.enable_torch_wrap(True):
        module = make_fx(function, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*arguments)
    with pass_context(Range(1, 8)):
        (run_pass or norm_pass.NormPass())(module.graph)
    module.graph.eliminate_dead_code()
    module.graph.lint()
    module.recompile()
    return module, len(module.graph.find_nodes(op="call_function", target=OURS))


def inputs(*leading):
    shapes = (*leading, WIDTH), (*leading, WIDTH), (WIDTH,)
    return [torch.randn(shape).bfloat16() for shape in shapes]


def as_native_models(layer, x, residual, weight):
    normed, total = NORMS.fused_add_rms_norm(x, residual, weight, EPSILON)
    return layer(normed), total


def as_transformers(layer, x, residual, weight):
    total = residual + x
    return layer(NORMS.rms_norm(total, weight, EPSILON).view(-1, WIDTH)), total


def with_an_early_reader_of_the_sum(layer, x, residual, weight):
    total = residual + x
    doubled = total * 2
    return layer(NORMS.rms_norm(total, weight, EPSILON)), doubled - total


@pytest.mark.parametrize(
    "model", [as_native_models, as_transformers, with_an_early_reader_of_the_sum]
)
def test_the_norm_before_a_layer_is_ours(layer, model):
    module, count = passed(lambda *arguments: model(layer, *arguments), *inputs(3))
    assert count == 1
    assert not [node for node in module.graph.nodes if "vllm_ir" in str(node.target)]
    x, residual, weight = inputs(5)
    result, total = module(x, residual, weight)
    exact = x.double() + residual.double()
    normed = torch.rms_norm(exact, [WIDTH], weight.double(), EPSILON)
    assert torch.equal(total, exact.bfloat16())
    assert torch.equal(result, layer(normed.bfloat16()))


def test_a_batch_of_one_sequence_of_any_length(layer):
    """vLLM's transformers back end gives a model its tokens so."""

    def model(x, residual, weight):
        return as_transformers(layer, x[None], residual[None], weight)

    assert passed(model, *inputs(3))[1] == 1


def test_vllm_keeps_a_copy_of_the_sum_that_would_else_share_memory_with_it(layer):
    def model(x, residual, weight):
        result, total = as_transformers(layer, x, residual, weight)
        return result, total, total[None].clone()

    def both_passes(graph):
        norm_pass.NormPass()(graph)
        UnsafeCloneEliminationPass(VllmConfig())(graph)

    module, count = passed(model, *inputs(3), run_pass=both_passes)
    _, total, copy = module(*inputs(5))
    assert count == 1
    assert total.data_ptr() != copy.data_ptr()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, r, w: NORMS.rms_norm(x, w, EPSILON),
        lambda x, r, w: NORMS.rms_norm(torch.add(x, r, alpha=2), w, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x + 1, w, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x + r[:1], w, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x.t().contiguous().t() + r, w, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x + r, None, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x + r, w, EPSILON, 16),
        lambda x, r, w: NORMS.rms_norm(x + r, w, EPSILON, variance_size=16),
        lambda x, r, w: NORMS.rms_norm(x + r, w.float() + 1, EPSILON),
        lambda x, r, w: NORMS.rms_norm(x + r, w, EPSILON) * 2,
        lambda x, r, w: NORMS.fused_add_rms_norm(x, r.float(), w, EPSILON)[0],
        lambda x, r, w: NORMS.fused_add_rms_norm(x, r, w, EPSILON, 16)[0],
        lambda x, r, w: NORMS.fused_add_rms_norm(x, r, w, EPSILON)[1],
    ],
)
def test_any_other_norm_is_left_alone(layer, norm):
    assert passed(lambda *arguments: layer(norm(*arguments)), *inputs(3))[1] == 0


@pytest.mark.parametrize(
    ("model", "name"), [(as_native_models, "fused_add_rms_norm"), (as_transformers, "rms_norm")]
)
@pytest.mark.parametrize(("priority", "count"), [(["native"], 1), (["vllm_c", "native"], 0)])
def test_a_kernel_that_the_user_chose_stays(layer, monkeypatch, model, name, priority, count):
    monkeypatch.setattr(getattr(ir.ops, name), "get_priority", lambda: priority)
    assert passed(lambda *arguments: model(layer, *arguments), *inputs(3))[1] == count


@pytest.mark.parametrize("wrapper", [None, "auto_functionalized", "auto_functionalized_v2"])
def test_the_norm_before_experts_is_ours(wrapper):
    module, _ = passed(lambda *rows: NORMS.fused_add_rms_norm(*rows, EPSILON)[0].neg(), *inputs(3))
    (reader,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
    reader.target = torch.ops.vllm.moe_forward.default
    if wrapper:
        reader.args, reader.kwargs = (reader.target,), {"hidden_states": reader.args[0]}
        reader.target = getattr(torch.ops.higher_order, wrapper)
    norm_pass.NormPass()(module.graph)
    assert len(module.graph.find_nodes(op="call_function", target=OURS)) == 1


def test_the_pass_of_the_user_still_runs_once_and_counts_in_the_cache_key(layer):
    calls, key = [], "post_grad_custom_post_pass"
    config = CompilationConfig(mode=CompilationMode.VLLM_COMPILE)
    config.inductor_compile_config[key] = CallableInductorPass(calls.append, uuid=3)
    for _ in range(2):
        norm_pass.install(config)
    both = config.inductor_compile_config[key]
    _, count = passed(lambda *rows: as_native_models(layer, *rows), *inputs(3), run_pass=both)
    assert (count, len(calls)) == (1, 1)
    assert both.uuid() != norm_pass.NormPass().uuid()
