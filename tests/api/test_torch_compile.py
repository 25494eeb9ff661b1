"""Every call under torch.compile gives the bits of the eager call."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hybrid_fp4 as fp4
from tests.support.api_calls import assert_same, every_call, rows
from tests.support.helpers import run_python
from tests.support.layers import random_experts, random_mlp, random_routing, unusual_experts


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_one_graph_serves_every_m(device):
    call = every_call(device)
    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    compiled(rows(9, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (9, 130, 17, 300):
            x = rows(m, device)
            assert_same(compiled(x), call(x))


def test_nvfp4_tensors_pass_in_and_out(device):
    def call(a, w):
        return fp4.quantize(fp4.gemm(a, w))

    compiled, w = torch.compile(call, fullgraph=True), fp4.quantize(rows(32, device))
    for m in (1, 5, 200, 700):
        a = fp4.quantize(rows(m, device))
        assert torch.equal(compiled(a, w).dequantize(), call(a, w).dequantize())


@pytest.mark.parametrize("activations", ["16bit", "fp4"])
def test_layers(device, activations):
    mlp = random_mlp(activations, device, input_scale=0.01)
    experts = random_experts(activations, device)

    def call(x, index, weights):
        return [mlp(x.unsqueeze(0)), experts(x, index, weights)]

    compiled = torch.compile(call, fullgraph=True, dynamic=True)
    for m in (9, 1, 140):
        arguments = rows(m, device), *random_routing(m, device)
        assert_same(compiled(*arguments), call(*arguments))


@pytest.mark.parametrize(("activations", "gated"), [("16bit", True), ("fp4", False)])
def test_unusual_experts(device, activations, gated):
    layer = unusual_experts(activations, device, gated)
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for m in (9, 140):
        arguments = rows(m, device), *random_routing(m, device)
        assert_same([compiled(*arguments)], [layer(*arguments)])


def test_a_graph_is_not_reused_for_another_clamp():
    x, w = rows(4, "cpu"), fp4.quantize(rows(8, "cpu"))
    compiled = torch.compile(fp4.dual_gemm, fullgraph=True, backend="aot_eager")
    for limit in (1.0, 2.0, 3.0):
        options = {"activation": fp4.ClampedSwiGLU(limit, beta=limit)}
        assert_same([compiled(x, w, w, **options)], [fp4.dual_gemm(x, w, w, **options)])


def test_ops_pass_opcheck(device):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.namespace == "hybrid_fp4":
                calls.append((op, arguments))
            return op(*arguments, **(options or {}))

    def recording(graph, inputs):
        def run(*arguments):
            with Recorder():
                return graph(*arguments)

        return run

    call, routing = every_call(device), random_routing(9, device)
    layers = [random_experts(activations, device) for activations in ("16bit", "fp4")]
    both = torch.compile(lambda x: (call(x), [f(x, *routing) for f in layers]), backend=recording)
    both(rows(9, device))
    names = {op.name().partition("::")[2] for op, _ in calls}
    assert names == {"gemm", "gemm_list", "quantize", "experts"}
    for op, arguments in calls:
        torch.library.opcheck(op, arguments)


def test_bad_arguments_are_still_named():
    w = fp4.quantize(torch.randn(8, 32))
    with pytest.raises(ValueError, match="same K"):
        torch.compile(lambda x: fp4.gemm(x, w), backend="eager")(rows(4, "cpu"))


def test_as_the_first_call_of_a_process(device):
    script = f"""
import torch, hybrid_fp4 as fp4
call = lambda x, w: fp4.gemm(fp4.quantize(x), fp4.quantize(w))
compiled = torch.compile(call, fullgraph=True, mode="reduce-overhead")
w = torch.randn(48, 64, device="{device}")
for m in (3, 3, 3, 140, 140, 140):
    x = torch.randn(m, 64, device="{device}")
    print(torch.equal(compiled(x, w), call(x, w)))
"""
    assert run_python("-c", script) == "True\n" * 6
