"""Adapters stay in floats and still act, over NVFP4 layers."""

import peft
import pytest
import torch

import hybrid_fp4 as fp4
from tests.support.adapters import ADAPTERS, TARGETS, adapted
from tests.support.checkpoints import logits, nvfp4_layers, quiet, reloaded, tiny_model
from tests.support.helpers import relative_error

pytestmark = quiet


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_stays_in_floats_and_still_acts(method, tmp_path):
    model, wanted = adapted(method), adapted(method)
    fp4.quantize_model(model)
    layers = nvfp4_layers(model)
    assert any(name.endswith("k_proj") for name in layers)
    if method in ("lora", "dora"):
        assert any(name.endswith("q_proj.base_layer") for name in layers) == (method == "lora")
    for name, layer in layers.items():
        wanted.get_submodule(name).weight.data = layer.weight.dequantize()
    assert relative_error(logits(model), logits(wanted)) < 0.02
    model.save_pretrained(tmp_path / "after")
    adapted(method).save_pretrained(tmp_path / "before")
    files = (tmp_path / name / "adapter_model.safetensors" for name in ("before", "after"))
    assert next(files).read_bytes() == next(files).read_bytes()


def test_the_layer_under_an_adapter_is_known_by_its_own_name(tmp_path):
    ignore = ["lm_head", r"re:.*\.down_proj"]
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(r=16, **TARGETS))
    body = fp4.quantize_model(model, ignore=ignore).unload()
    plain = fp4.quantize_model(tiny_model("llama"), ignore=ignore)
    assert torch.equal(logits(reloaded(body, tmp_path)), logits(plain))


@pytest.mark.filterwarnings("error")
def test_an_adapter_that_transformers_added_is_saved_alone(tmp_path):
    model = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False))
    wanted = {key: value.clone() for key, value in model.get_adapter_state_dict().items()}
    fp4.quantize_model(model, ignore=["lm_head", "router"]).save_pretrained(tmp_path)
    saved = peft.load_peft_weights(tmp_path, device="cpu")
    assert len(saved) == len(wanted)
    assert all(saved[f"base_model.model.{key}"].equal(value) for key, value in wanted.items())
