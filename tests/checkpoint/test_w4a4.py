"""Which layers of a checkpoint run W4A4, also after a save."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.checkpoint import w4a4
from hybrid_fp4.core.target import ARCHITECTURES
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    Export,
    logits,
    quiet,
    reloaded,
    tiny_model,
    tools,
)

pytestmark = quiet


def test_w4a4_and_allow_fp8_can_be_had_again(tmp_path):
    model = fp4.quantize_model(tiny_model("llama"), activations="fp4", allow_fp8=True)
    loaded = reloaded(model, tmp_path, activations="fp4", allow_fp8=True)
    assert torch.equal(logits(loaded), logits(model))
    # Other engines would take "NVFP4" to mean that there are input scales.
    assert Export(tmp_path).config["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    for opened in (model, loaded):
        assert (
            opened.model.layers[0].mlp.allow_fp8
            and opened.get_submodule(ATTENTION).q_proj.allow_fp8
        )
    assert not fp4.load_model(tmp_path).model.layers[0].mlp.allow_fp8


def test_each_layers_mode_survives_saving_and_a_load_in_16_bits(tmp_path):
    model = tiny_model("mixtral", num_local_experts=2)
    fp4.quantize_model(model, ignore=["self_attn", "lm_head"], activations="fp4")
    in_16_bits = reloaded(fp4.quantize_model(model), tmp_path / "first")
    loaded = reloaded(in_16_bits, tmp_path / "second", activations="fp4")
    assert (in_16_bits.nvfp4_activations, loaded.nvfp4_activations) == ("16bit", "mixed")
    assert torch.equal(logits(loaded), logits(model))


def test_layers_with_and_without_input_scales_are_saved_as_mixed(tmp_path):
    model = fp4.quantize_model(fp4.load_model(DATA / "modelopt", activations="fp4"), ignore=[])
    loaded = reloaded(model, tmp_path, activations="fp4")
    layers = Export(tmp_path).config["quantization_config"]["quantized_layers"]
    assert layers["lm_head"]["quant_algo"] == "W4A16_NVFP4"
    assert loaded.nvfp4_activations == "mixed"
    assert torch.equal(logits(loaded), logits(model))


@tools
@pytest.mark.parametrize(("arch", "wanted"), [("sm_90", "16bit"), ("sm_100", "fp4")])
def test_auto_takes_w4a4_with_input_scales_and_fp4_cores(tool, arch, wanted, monkeypatch, tmp_path):
    monkeypatch.setattr(w4a4, "target_of", lambda device: ARCHITECTURES[arch])
    assert fp4.load_model(DATA / tool).nvfp4_activations == wanted
    export = Export(DATA / tool)
    export.tensors = {k: v for k, v in export.tensors.items() if "proj.input_" not in k}
    assert fp4.load_model(export.save(tmp_path)).nvfp4_activations == "16bit"
    with pytest.raises(fp4.UnsupportedError, match="weight-only"):
        fp4.load_model(tmp_path, activations="fp4")
