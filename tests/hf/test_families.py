"""Every family of checkpoints gives its logits, also after saving, and FP8 layers their values."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText

import hybrid_fp4 as fp4
from tests.support.checkpoints import FAMILIES, TOKENS, Export, logits, quiet, reloaded, tiny_model
from tests.support.helpers import bits, relative_error

pytestmark = quiet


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
        ignored = (export.config["quantization_config"]["ignore"] for export in (saved, exported))
        ours, theirs = ({name for name in names if "layers." in name} for names in ignored)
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
    first, other = (model(tokens, pixel_values=image, **inputs).logits[0, -1] for image in images)
    assert relative_error(first, other) > 0.05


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
    for (name, source), other in zip(plain.named_parameters(), model.parameters(), strict=True):
        if name.endswith("_bias"):
            other.data.copy_(source.data.normal_(0, 0.3))
    calibration = [TOKENS] if method == "mse" else None
    ignore = ["lm_head", "re:.*(?<!s)\\.\\w+_proj", "shared_experts"][: 2 + (kind == "nemotron_h")]
    fp4.quantize_model(model, ignore=ignore, method=method, calibration=calibration)
    layers = {
        name: part for name, part in model.named_modules() if isinstance(part, fp4.nn.Experts)
    }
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
