"""Whatever watches torch's ops sees each of our launches, and gives the eager call's bits."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import hybrid_fp4 as fp4
from hybrid_fp4.api import eager
from hybrid_fp4.dispatch import helper_kernels
from tests.support.api_calls import assert_same, every_call, rows
from tests.support.layers import random_experts, random_linear, random_mlp, random_routing

OPS = {"gemm", "quantize", "experts"}


class Layers(torch.nn.Module):
    def __init__(self, activations, device):
        super().__init__()
        self.linear = random_linear(activations, device, bias=True)
        self.mlp = random_mlp(activations, device, input_scale=0.01)
        self.experts = random_experts(activations, device)

    def forward(self, x, index, weights):
        return self.linear(x), self.mlp(x), self.experts(x, index, weights)


def inputs(device):
    return rows(9, device), *random_routing(9, device)


def with_make_fx(**options):
    return lambda call, given: make_fx(call, **options)(*given)


TRACERS = {
    "make_fx": with_make_fx(),
    "before autograd": with_make_fx(pre_dispatch=True),
    "symbolic": with_make_fx(tracing_mode="symbolic", _allow_non_fake_inputs=True),
    "functionalized": lambda call, given: make_fx(torch.func.functionalize(call))(*given),
    "export": lambda call, given: torch.export.export(call, given).module(),
}


def our_ops_in(traced):
    return {op for op in OPS if f"torch.ops.hybrid_fp4.{op}" in traced.code}


@pytest.mark.parametrize("activations", ["16bit", "fp4"])
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_layers_follow_other_input(device, tracer, activations):
    layers = Layers(activations, device)
    traced, others = TRACERS[tracer](layers, inputs(device)), inputs(device)
    assert our_ops_in(traced) == (OPS if activations == "fp4" else OPS - {"quantize"})
    assert_same(traced(*others), layers(*others))


@pytest.mark.parametrize("tracer", ["make_fx", "before autograd"])
def test_traced_products_follow_other_input(device, tracer):
    call = every_call(device)
    traced, x = TRACERS[tracer](call, [rows(9, device)]), rows(9, device)
    assert_same(traced(x), call(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*jit.trace.*deprecated")
def test_torchscript_is_refused(device):
    with pytest.raises(fp4.UnsupportedError, match=r"use torch\.export"):
        torch.jit.trace(random_linear("16bit", device), rows(9, device))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "hybrid_fp4":
            self.ours.add(op.name().partition("::")[2])
        return op(*arguments, **(options or {}))


def test_under_a_mode_and_after_it(device, monkeypatch):
    call, layers, given = every_call(device), Layers("fp4", device), inputs(device)
    wanted = [*call(given[0]), *layers(*given)]
    for mode in (FlopCounterMode(display=False), recorder := Recorder()):
        with mode:
            results = [*call(given[0]), *layers(*given)]
        assert_same(results, wanted)
    assert recorder.ours == OPS | {"gemm_list"}

    monkeypatch.delattr("hybrid_fp4.api.custom_ops.gemm")
    with torch.inference_mode(), torch.device(device):
        assert_same(layers(*given), wanted[-3:])


def test_fake_tensors_launch_nothing_even_outside_their_mode(device, monkeypatch):
    call, layers, given = every_call(device), Layers("fp4", device), inputs(device)
    wanted = [*call(given[0]), *layers(*given)]
    fakes = list(map(FakeTensorMode(allow_non_fake_inputs=True).from_tensor, given))
    monkeypatch.delattr(eager, "runner_for")
    monkeypatch.delattr(helper_kernels, "_run")
    results = [*call(fakes[0]), *layers(*fakes)]
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in wanted]


def test_a_fake_call_leaves_nothing_behind_for_a_real_one(device, monkeypatch):
    def product():
        codes = torch.full((1, 128, 32), 0x22, dtype=torch.uint8, device=device).permute(1, 2, 0)
        scales = torch.full((32, 4, 1, 4, 1, 1), 0x38, dtype=torch.uint8, device=device)
        c = torch.full((128, 128, 1), torch.nan, dtype=torch.float16, device=device)
        return fp4.gpumode.gemm((codes, codes, None, None, scales, scales, c))

    monkeypatch.setattr(fp4.gpumode, "_ones", {})
    with FakeTensorMode():
        assert product().shape == (128, 128, 1)
    assert (product() == 64).all()
