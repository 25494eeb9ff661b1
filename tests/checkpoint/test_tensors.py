"""NVFP4 and FP8 tensors give their values, and a damaged one is refused by name."""

import pytest
import torch

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    EXPERT,
    FAMILIES,
    MLP,
    Export,
    logits,
    quiet,
    reloaded,
    tiny_model,
)

pytestmark = quiet

Q_PROJ = "model.layers.0.self_attn.q_proj"


def test_a_global_scale_for_each_row_saves_and_loads(tmp_path):
    model = fp4.quantize_model(tiny_model("llama"))
    attention = model.get_submodule(ATTENTION)
    attention.o_proj = fp4.nn.Linear(fp4.quantize(torch.randn(64, 64), per_row=True))
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


@pytest.mark.parametrize("part", ["weight", "weight_scale", "weight_scale_2"])
def test_a_tensor_of_zeros_is_named_with_its_file(part, tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors[f"{EXPERT}.up_proj.{part}"].zero_()
    with pytest.raises(ValueError, match=f"up_proj.{part} in .*model.safetensors is damaged"):
        fp4.load_model(export.save(tmp_path))


def test_a_weight_that_really_is_zero_loads(tmp_path):
    model = tiny_model("llama")
    model.get_submodule(ATTENTION).o_proj.weight.data.zero_()
    assert torch.equal(logits(reloaded(fp4.quantize_model(model), tmp_path)), logits(model))


def e8m0(*shape):
    return torch.randint(120, 126, shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "scale", "block", "settings"),
    [
        ("weight_scale", torch.tensor(0.25), (64, 64), {}),
        ("weight_scale", torch.rand(64, 1).bfloat16(), (1, 64), {}),
        ("weight_scale", torch.rand(64), (1, 64), {}),
        ("weight_scale", torch.rand(2, 1, 4, 1), (32, 16), {}),
        ("weight_scale", e8m0(64, 2), (1, 32), {}),
        ("weight_scale_inv", torch.rand(2, 2), (48, 48), {"weight_block_size": [48, 48]}),
        ("scale", e8m0(1, 1).view(torch.float8_e8m0fnu), (128, 128), {"quant_method": "fp8"}),
    ],
)
def test_an_fp8_layer_is_dequantized_and_reported(name, scale, block, settings, device, tmp_path):
    export = Export(DATA / "modelopt")
    export.config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", **settings}
    values = torch.randn(64, 64).to(torch.float8_e4m3fn)
    del export.tensors[f"{Q_PROJ}.weight_scale"], export.tensors[f"{Q_PROJ}.weight_scale_2"]
    export.tensors |= {f"{Q_PROJ}.weight": values, f"{Q_PROJ}.{name}": scale}
    added = f"{(64 * 64 - scale.nbytes) / 1000:.2f}kB"
    with pytest.warns(UserWarning, match=f"dequantized 1 FP8 layers, which now take {added} more"):
        model = fp4.load_model(export.save(tmp_path), device=device)
    assert "FP8" in model.nvfp4_skipped[Q_PROJ]
    gains = scale.float() if scale.itemsize > 1 else 2.0 ** (scale.view(torch.uint8).int() - 127)
    gains = torch.kron(gains.reshape(-(-64 // block[0]), -1), torch.ones(block))[:64, :64]
    assert torch.equal(
        model.get_submodule(Q_PROJ).weight.cpu(), (values.float() * gains).bfloat16()
    )


def test_fp8_experts_and_damaged_fp8(tmp_path):
    export, plain = Export(DATA / "modelopt"), Export(DATA / "bf16").tensors
    export.tensors = {key: value for key, value in export.tensors.items() if ".experts." not in key}
    for key in (key for key in plain if ".experts." in key):
        export.tensors[key] = (plain[key] * 512).to(torch.float8_e4m3fn)
        export.tensors[f"{key}_scale"] = torch.tensor(1 / 512)
    experts = fp4.load_model(export.save(tmp_path), device="cpu").model.layers[1].mlp.experts
    key = "model.layers.1.mlp.experts.2.up_proj.weight"
    assert torch.equal(experts.gate_up_proj[2, 32:], export.tensors[key].bfloat16() / 512)
    export.tensors[key].view(torch.uint8)[3, 3] = 0x7F
    with pytest.raises(ValueError, match=f"{key} in .*model.safetensors is not finite"):
        fp4.load_model(export.save(tmp_path))
    del export.tensors[f"{key}_scale"]
    with pytest.raises(ValueError, match=f"lacks {key}_scale"):
        fp4.load_model(export.save(tmp_path))


def test_fp8_scales_of_an_unclear_direction_are_refused(tmp_path):
    export, stack = Export(FAMILIES / "gpt-oss"), "model.layers.0.mlp.experts.down_proj"
    experts, half_k, n = export.tensors[stack].shape
    del export.tensors[f"{stack}_weight_scale_2"]
    export.tensors[stack] = torch.ones(experts, 2 * half_k, n).to(torch.float8_e4m3fn)
    scales = export.tensors[f"{stack}_weight_scale"] = torch.rand(experts, 1, n)
    other = stack.replace("down", "gate_up")
    del export.tensors[f"{other}_weight_scale_2"], export.tensors[f"{other}_weight_scale"]
    export.tensors[other] = torch.ones(experts, n, 4 * half_k)
    for key in (stack, other):
        export.tensors.pop(f"{key}_input_scale", None)
    loaded = fp4.load_model(export.save(tmp_path), device="cpu").get_parameter(stack)
    assert torch.equal(loaded, scales.bfloat16().expand_as(loaded))
    export.tensors[f"{stack}_weight_scale"] = scales[:, 0]
    with pytest.raises(fp4.UnsupportedError, match="either side"):
        fp4.load_model(export.save(tmp_path))

    export = Export(FAMILIES / "llama-fp8-attention")
    export.tensors[f"{Q_PROJ}.weight_scale"] = torch.rand(2)
    with pytest.raises(ValueError, match=r"weight_scale in .* must be one number or"):
        fp4.load_model(export.save(tmp_path))


def test_a_compressed_tensors_scale_divides(tmp_path):
    export = Export(DATA / "compressed-tensors")
    export.tensors[f"{MLP}.up_proj.weight_packed"].fill_(0x22)
    export.tensors[f"{MLP}.up_proj.weight_scale"].fill_(1)
    export.tensors[f"{MLP}.up_proj.weight_global_scale"].fill_(4)
    model = fp4.load_model(export.save(tmp_path))
    assert (model.get_submodule(MLP).up_proj.weight.dequantize() == 0.25).all()


def scale_bytes(value):
    return torch.full((32, 4), value, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (f"{EXPERT}.up_proj.input_scale", None, ValueError),
        (f"{EXPERT}.up_proj.weight", None, ValueError),
        (f"{MLP}.up_proj.weight_scale_2", None, ValueError),
        ("model.norm.weight", None, ValueError),
        ("model.norm.weight", torch.ones(3), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", scale_bytes(0x7F), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", scale_bytes(0xB8), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", torch.ones(32, 4), ValueError),
        (f"{MLP}.up_proj.weight_scale_2", torch.tensor(torch.nan), ValueError),
        (f"{MLP}.up_proj.pre_quant_scale", torch.ones(64), fp4.UnsupportedError),
        (f"{MLP}.up_proj.svdquant_lora_a", torch.ones(4, 64), fp4.UnsupportedError),
        (f"{MLP}.up_proj.weight", torch.ones(96, 64).to(torch.float8_e4m3fn), fp4.UnsupportedError),
        (
            "model.layers.1.mlp.experts.down_proj",
            torch.ones(4, 32, 32).byte(),
            fp4.UnsupportedError,
        ),
    ],
)
def test_a_tensor_is_refused_by_name(key, value, error, tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors = {k: v for k, v in (export.tensors | {key: value}).items() if v is not None}
    with pytest.raises(error, match=key.removeprefix("model.").removesuffix("down_proj")):
        fp4.load_model(export.save(tmp_path))
