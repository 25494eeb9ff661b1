"""Every family of checkpoints gives its logits, also after saving, and FP8 layers their values."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

import hybrid_fp4 as fp4
from tests.support.checkpoints import DATA, FAMILIES, TOKENS, Export, logits, reloaded, tiny_model
from tests.support.helpers import bits, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:(hybrid_fp4 dequantized|quantize_model left alone)")

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("family", sorted(folder.name for folder in FAMILIES.iterdir()))
def test_a_family_gives_its_logits_and_again_after_saving(family, device, tmp_path):
    expected = json.loads((FAMILIES / family / "expected.json").read_text())
    tokens, wanted = torch.tensor(expected["tokens"]), torch.tensor(expected["logits"])
    model = fp4.load_model(FAMILIES / family, device=device, activations="16bit")
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
    got = model(tokens.to(device)).logits[0]
    # In bf16 a near tie in a router may fall the other way, and spoil a few tokens.
    errors = (got.cpu() - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    assert errors.median() < 0.02
    assert model.generate(tokens.to(device), min_new_tokens=2, max_new_tokens=2).shape == (1, 14)

    assert torch.equal(reloaded(model, tmp_path)(tokens.to(device)).logits[0], got)
    if (FAMILIES / family / "hf_quant_config.json").exists():
        saved, exported = Export(tmp_path), Export(FAMILIES / family)
        assert saved.tensors.keys() == exported.tensors.keys()
        for key, tensor in exported.tensors.items():
            assert torch.equal(
                bits(saved.tensors[key]), bits(tensor.to(saved.tensors[key].dtype))
            ), key
        ignored = (one.config["quantization_config"]["ignore"] for one in (saved, exported))
        ours, theirs = ({name for name in one if "layers." in name} for one in ignored)
        assert {name for name in ours if "vision" not in name} == theirs


@pytest.mark.parametrize("family", ["qwen3-vl", "qwen3.6-mixed"])
def test_the_image_counts(family, device):
    model = fp4.load_model(FAMILIES / family, device=device)
    model.config.image_token_id = 9
    tokens = torch.tensor([[1, 9, 9, 9, 9, 2]], device=device)
    inputs = {
        "image_grid_thw": torch.tensor([[1, 2, 2]], device=device),
        "mm_token_type_ids": (tokens == 9).int(),
    }
    images = torch.randn(2, 4, 24, generator=torch.Generator().manual_seed(0)).to(device)
    one, other = (model(tokens, pixel_values=image, **inputs).logits[0, -1] for image in images)
    assert relative_error(one, other) > 0.05


def test_an_image_text_model_converts_saves_and_loads(tmp_path):
    config = fp4.load_model(FAMILIES / "qwen3-vl", device="cpu").config
    del config.quantization_config
    model = fp4.quantize_model(AutoModelForImageTextToText.from_config(config).eval())
    loaded = reloaded(model, tmp_path)
    assert isinstance(loaded.model.visual.merger.linear_fc1, fp4.nn.Linear)
    assert torch.equal(logits(loaded), logits(model))


def test_a_checkpoint_whose_tower_was_removed_runs_as_text(tmp_path):
    export = Export(FAMILIES / "qwen3.6-mixed")
    export.tensors = {key: value for key, value in export.tensors.items() if "visual" not in key}
    whole, text = map(fp4.load_model, (FAMILIES / "qwen3.6-mixed", export.save(tmp_path)))
    assert torch.equal(logits(text), logits(whole))


EXPERT_FAMILIES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4},
    "llama4_text": {"num_local_experts": 2, "num_experts_per_tok": 2, "intermediate_size_mlp": 64},
    "nemotron_h": {
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 2,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
    },
}


@pytest.mark.parametrize("kind", EXPERT_FAMILIES)
@pytest.mark.parametrize("method", ["amax", "mse"])
def test_converted_experts_compute_what_transformers_does(kind, method, tmp_path):
    """Every token picks every expert, so that no near tie in a router matters."""
    plain, model = (tiny_model(kind, **EXPERT_FAMILIES[kind]) for _ in range(2))
    for (name, one), other in zip(plain.named_parameters(), model.parameters(), strict=True):
        if name.endswith("_bias"):
            other.data.copy_(one.data.normal_(0, 0.3))
    calibration = [TOKENS] if method == "mse" else None
    ignore = ["lm_head", "re:.*(?<!s)\\.\\w+_proj", "shared_experts"][: 2 + (kind == "nemotron_h")]
    fp4.quantize_model(model, ignore=ignore, method=method, calibration=calibration)
    layers = {name: one for name, one in model.named_modules() if isinstance(one, fp4.nn.Experts)}
    assert layers
    for name, layer in layers.items():
        theirs, up, down = plain.get_submodule(name), layer.up_proj, layer.down_proj
        up, down = up.weight.dequantize(), down.weight.dequantize()
        if kind == "nemotron_h":
            theirs.up_proj.data.copy_(up), theirs.down_proj.data.copy_(down)
            continue
        pair = torch.stack((layer.gate_proj.weight.dequantize(), up), 1 + (kind == "gpt_oss"))
        assert relative_error(pair.flatten(1, 2).mT, theirs.gate_up_proj) < 0.15
        theirs.gate_up_proj.data.copy_(pair.flatten(1, 2).mT), theirs.down_proj.data.copy_(down.mT)
    assert relative_error(logits(model), logits(plain)) < 4e-3
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_llama4s_experts_one_by_one(tmp_path):
    """llm-compressor stores them so, each with global scales of its own."""
    model = fp4.load_model(FAMILIES / "llama4", device="cpu")
    export = Export(FAMILIES / "llama4")
    export.tensors = model.state_dict()
    for key in [key for key in export.tensors if key.endswith("1.up_proj.weight_scale_2")]:
        export.tensors[key] *= 2
        export.tensors[key.replace("up_proj", "down_proj")] /= 2
    loaded = fp4.load_model(export.save(tmp_path / "one by one"), device="cpu")
    assert torch.equal(logits(loaded), logits(model))
    assert torch.equal(logits(reloaded(loaded, tmp_path / "saved")), logits(model))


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
