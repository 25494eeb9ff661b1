"""Under autocast a layer computes in autocast's type, as torch's do. The GEMMs keep theirs."""

import pytest
import torch
from torch import distributed

import hybrid_fp4 as fp4
from tests.support.helpers import relative_error
from tests.support.layers import (
    HIDDEN,
    all_kinds,
    layer_and_inputs,
    modes,
    random_linear,
    random_mlp,
)


@modes
@all_kinds
@pytest.mark.parametrize("given", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("asked", [torch.float16, torch.bfloat16])
def test_the_input_is_cast(device, kind, activations, given, asked):
    layer, (x, *routing) = layer_and_inputs(kind, activations, device)
    x = torch.randn_like(x, dtype=given)
    with torch.autocast(device.type, asked):
        result = layer(x, *routing)
        with torch.autocast(device.type, enabled=False):
            assert layer(x, *routing).dtype == given
    assert result.dtype == asked
    assert torch.equal(result, layer(x.to(asked), *routing))


def test_an_fp16_layer_does_not_overflow_under_bf16(device):
    theirs = torch.nn.Linear(HIDDEN, 32, device=device, dtype=torch.float16)
    torch.nn.init.ones_(theirs.weight)
    ours = fp4.nn.Linear(fp4.quantize(theirs.weight), theirs.bias)
    x = torch.full((2, HIDDEN), 30000, device=device, dtype=torch.float16)
    with torch.autocast(device.type, torch.bfloat16):
        result, wanted = ours(x), theirs(x)
    assert result.dtype == wanted.dtype
    assert relative_error(result, wanted) < 2**-7


def test_a_gated_mlp_that_calls_its_parts_one_by_one(device):
    mlp = random_mlp("16bit", device)
    mlp.up_proj.register_forward_hook(lambda *_: None)
    x = (torch.randn(5, HIDDEN, device=device) * 3000).half()
    with torch.autocast(device.type, torch.bfloat16):
        result = mlp(x)
    assert result.isfinite().all()
    assert torch.equal(result, mlp(x.bfloat16()))


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_compiled(device, kind):
    torch.compiler.reset()
    layer, (x, *routing) = layer_and_inputs(kind, "16bit", device)
    x, wanted = x.float(), layer(x.half(), *routing)

    def inside(*inputs):
        with torch.autocast(device.type, torch.float16):
            return layer(*inputs)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert compiled(x, *routing).dtype == torch.float32
    with torch.autocast(device.type, torch.float16):
        results = [compiled(x, *routing)]
    results.append(torch.compile(inside, fullgraph=True, backend="aot_eager")(x, *routing))
    for result in results:
        assert result.dtype == wanted.dtype
        assert torch.equal(result, wanted)


def test_shards(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for kind, style in [("linear", "row"), ("mlp", None), ("experts", None)]:
            layer, (x, *routing) = layer_and_inputs(kind, "16bit", "cpu")
            part, x = fp4.nn.shard(layer, style), x.half() * 8000
            with torch.autocast("cpu", torch.bfloat16):
                result = part(x, *routing)
            assert result.dtype == torch.bfloat16
            assert torch.equal(result, part(x.bfloat16(), *routing))
    finally:
        distributed.destroy_process_group()


def test_the_autocast_of_another_device_does_not_count():
    layer = random_linear("16bit", "cpu").to("meta")
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(torch.ones(2, HIDDEN, device="meta").half()).dtype == torch.float16


def test_gemms_keep_the_types_that_they_are_given(device):
    x, w = torch.randn(4, HIDDEN, device=device).half(), random_linear("16bit", device).weight

    def call():
        return fp4.gemm(x, w), fp4.dual_gemm(fp4.quantize(x), w, fp4.concat([w]), out_dtype=x.dtype)

    with torch.autocast(device.type, torch.bfloat16):
        results = call()
    for result, wanted in zip(results, call(), strict=True):
        assert result.dtype == torch.float16
        assert torch.equal(result, wanted)
