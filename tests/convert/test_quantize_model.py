"""Conversion in place: whole, interrupted or repeated."""

import copy

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    TOKENS,
    Export,
    logits,
    nvfp4_layers,
    quiet,
    reloaded,
    tiny_model,
)
from tests.support.helpers import relative_error

pytestmark = quiet


@pytest.mark.parametrize(
    ("kind", "options", "fused"),
    [
        ("llama", {"tie_word_embeddings": True}, fp4.nn.GatedMLP),
        ("llama", {"mlp_bias": True, "attention_bias": True}, fp4.nn.Linear),
        ("qwen3", {}, fp4.nn.GatedMLP),
        ("gemma2", {}, fp4.nn.GatedMLP),
        ("qwen3_moe", {}, fp4.nn.Experts),
        ("mixtral", {"num_local_experts": 2}, fp4.nn.Experts),
    ],
)
def test_a_model_converts_saves_and_loads(kind, options, fused, tmp_path):
    model = tiny_model(kind, **options)
    original = logits(model)
    assert fp4.quantize_model(model) is model
    assert any(isinstance(module, fused) for module in model.modules())
    assert [name for name, layer in model.named_modules() if type(layer) is nn.Linear] == [
        "lm_head"
    ]
    assert 0.02 < relative_error(logits(model), original) < 0.4

    model.save_pretrained(tmp_path / "saved")
    export = Export(tmp_path / "saved")
    if kind == "mixtral":
        for new, old in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            export.tensors = {
                key.replace(new, old).replace(".mlp.", ".block_sparse_moe."): value
                for key, value in export.tensors.items()
            }
    for folder in (tmp_path / "saved", export.save(tmp_path / "renamed")):
        loaded = fp4.load_model(folder, device="cpu")
        assert torch.equal(logits(loaded), logits(model))
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == model.config.tie_word_embeddings
    assert relative_error(logits(model), logits(export.decoded_model(tmp_path / "plain"))) < 4e-3


def test_a_whole_model_compiles():
    model = fp4.quantize_model(tiny_model("llama"), activations="fp4")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(TOKENS, use_cache=False).logits, logits(model))


def test_a_bad_weight_changes_nothing():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).requires_grad_(False)
    model[1].weight[3, 3] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"1\.weight must be finite"):
        fp4.quantize_model(model)
    assert torch.equal(model[0].weight, before[0].weight)


def test_half_a_conversion_saves_loads_and_resumes(tmp_path, monkeypatch):
    model, installed = tiny_model("llama"), []
    install = model.set_submodule

    def interrupt_the_fifth(*arguments):
        if len(installed) == 4:
            raise KeyboardInterrupt
        installed.append(install(*arguments))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model, "set_submodule", interrupt_the_fifth)
        fp4.quantize_model(model)
    assert "interrupted" in model.nvfp4_skipped["model.layers.1.mlp.up_proj"]
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    whole = fp4.quantize_model(tiny_model("llama"))
    assert torch.equal(logits(fp4.quantize_model(model)), logits(whole))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_second_call_changes_the_options_that_it_names(kind, tmp_path):
    def converted(**options):
        return fp4.quantize_model(tiny_model(kind, num_local_experts=2), **options)

    model = fp4.quantize_model(converted(ignore=["o_proj", "lm_head"]), activations="fp4")
    assert model.nvfp4_activations == "fp4"
    assert torch.equal(logits(model), logits(converted(activations="fp4")))
    assert torch.equal(logits(reloaded(model, tmp_path, activations="fp4")), logits(model))
    for allowed in (True, False):
        fp4.quantize_model(fp4.quantize_model(model, allow_fp8=allowed))
        assert {layer.allow_fp8 for layer in nvfp4_layers(model).values()} == {allowed}
    assert model.nvfp4_activations == "fp4"
    fp4.quantize_model(model, activations="16bit")
    assert torch.equal(logits(model), logits(converted()))
    model.save_pretrained(tmp_path)
    assert "dynamic_input_scales" not in Export(tmp_path).config["quantization_config"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "mse"}, "NVFP4 already"),
        ({"method": "mse", "calibration": [TOKENS]}, "NVFP4 already"),
        ({"ignore": ["lm_head", "up_proj"]}, "both gate_proj and up_proj"),
    ],
)
def test_a_second_call_refuses_what_it_cannot_change(options, words):
    model = fp4.quantize_model(tiny_model("llama"))
    with pytest.raises(ValueError, match=words):
        fp4.quantize_model(model, activations="fp4", **options)
    assert {layer.activations for layer in nvfp4_layers(model).values()} == {"16bit"}
