"""In W4A4, the first GEMM of an MLP writes what the second reads."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import helper_kernels, plan, precompile, registry, runners
from hybrid_fp4.ptx_kernels.base import PtxKernel
from hybrid_fp4.ptx_kernels.nvfp4_output import checking
from hybrid_fp4.ptx_kernels.tcgen05.kernel import Tcgen05Kernel
from hybrid_fp4.ptx_kernels.wgmma.kernel import WgmmaKernel
from tests.support.busy import changed_results
from tests.support.helpers import assert_same_values, captured

_HERE = target_of(default_device())
TARGET = _HERE if _HERE.capability else ARCHITECTURES["sm_90"]
KERNELS = [k for k in registry.kernels_for("ptx", TARGET) if checking.cases_for(k, TARGET)]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_the_output_has_the_quantizers_bits(kernel):
    device = default_device()
    assert checking.find_fault(kernel, TARGET, device) is None
    for case in checking.cases_for(kernel, TARGET):
        (group,) = case.operands(device)
        kernel.load(case.problem.unquantized(), TARGET, device)([group])
        operands = checking.operands_after(group)
        kernel.load(case.problem, TARGET._replace(sms=kernel.cluster), device)([operands])
        scales = [scale.cpu() for scale in operands.input_scales]
        assert_same_values(operands.result, quantizer.quantize_shared(group.out.cpu(), scales))


def test_the_self_check_sees_a_block_in_the_wrong_place():
    floats = torch.randn(8, 64)
    assert checking._count_far_off(fp4.quantize(floats), floats) == 0
    assert checking._count_far_off(fp4.quantize(floats.roll(16, 1)), floats) > 0


def mlp(device, hidden, inner):
    sizes = (inner, hidden), (inner, hidden), (hidden, inner)
    weights = (fp4.quantize(torch.randn(size, device=device) / 16) for size in sizes)
    bias = torch.randn(hidden, device=device)
    return fp4.nn.GatedMLP(
        *(
            fp4.nn.Linear(weight, own, input_scale=scale, activations="fp4")
            for weight, own, scale in zip(
                weights, (None, None, bias), (0.01, 0.02, 0.05), strict=True
            )
        )
    )


@pytest.mark.parametrize("shape", [(0,), (2, 3), (1024,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_mlp_gives_the_bits_of_separate_calls(device, shape, dtype):
    layer = mlp(device, 256, 2112 if device.type == "cuda" else 96)
    x = torch.randn(*shape, 256, device=device).to(dtype)
    fused, seen = layer(x), []
    layer.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    assert torch.equal(fused, layer(x))
    assert seen == [dtype]


def test_a_hook_on_all_modules_sees_the_down_projection():
    layer, seen = mlp("cpu", 64, 96), []
    with torch.nn.modules.module.register_module_forward_hook(lambda own, *_: seen.append(own)):
        layer(torch.randn(3, 64))
    assert seen == [layer.down_proj, layer]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mlp", "experts"])
def test_a_layer_launches_one_quantizer_and_a_graph_follows_its_scale(kind, monkeypatch):
    device, calls, quantize = default_device(), [], helper_kernels.quantize_shared
    if TARGET.capability not in (90, 100, 103):
        pytest.skip("no kernel for this GPU quantizes its output")
    layer, inputs = mlp(device, 256, 2112), [torch.randn(1024, 256, device=device).bfloat16()]
    if kind == "experts":
        sizes = (64, 768, 256), (64, 768, 256), (64, 256, 768)
        weights = (fp4.quantize(torch.randn(size, device=device) / 16) for size in sizes)
        layer = fp4.nn.Experts(*weights, input_scales=[0.01, 0.02, 0.05], activations="fp4")
        inputs += reversed(torch.rand(1024, 64, device=device).topk(8))
    monkeypatch.setattr(
        helper_kernels, "quantize_shared", lambda *a: calls.append(1) or quantize(*a)
    )
    before = layer(*inputs)
    assert len(calls) == 1
    out = torch.empty_like(before)
    assert changed_results(lambda: out.copy_(layer(*inputs)), [out], calls=200) == 0
    graph, replayed = captured(lambda: layer(*inputs))
    layer.down_proj.input_scale.fill_(0.003)
    graph.replay()
    for family in (WgmmaKernel, Tcgen05Kernel):
        monkeypatch.setattr(family, "can_quantize_out", PtxKernel.can_quantize_out)
    runners.forget()
    calls.clear()
    assert torch.equal(replayed, layer(*inputs))
    runners.forget()
    assert len(calls) == 2
    assert not torch.equal(replayed, before)


@pytest.mark.parametrize("shape", ["dual_gemm 1x14336x4096", "grouped_dual_gemm 8x768x2048 E=128"])
def test_on_blackwell_every_size_does_it_and_warmup_compiles_that(shape):
    problem, target = parse_shape(shape)._replace(quantizes_out=True), ARCHITECTURES["sm_100"]
    work = precompile.needed({problem: 4096}, target, "auto", set())
    assert all(posed.quantizes_out for _, posed in work)
    for m in (1, 17, 300, 4096):
        chosen = plan.choose(problem.with_m(m).unquantized(), target, "auto").kernel
        assert chosen in dict(work)
