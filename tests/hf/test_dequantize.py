"""`dequantize_model` gives a model its own classes back, with the NVFP4 layers' values."""

import copy
import gc
import json
import pickle
import weakref

import peft
import pytest
import torch
import transformers

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    DATA,
    FAMILIES,
    TOKENS,
    Export,
    logits,
    nvfp4_layers,
    on_cpu,
    quiet,
    tiny_gpt2,
    tiny_model,
)
from tests.support.helpers import CLAMPED, relative_error
from tests.support.layers import random_mlp, random_routing, random_weight

pytestmark = quiet


def classes_in(model):
    return {name: type(module) for name, module in model.named_modules()}


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
def test_the_weights_are_those_that_the_checkpoint_encodes(tool, tmp_path):
    model = on_cpu(DATA / tool).dequantize(torch.float32)
    wanted = Export(DATA / tool).decoded_model(tmp_path / "plain")
    assert classes_in(model) == classes_in(wanted)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=1e-6, atol=0)
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("family", ["gpt-oss", "llama4", "minimax", "nemotron-relu2"])
def test_a_loaded_model_is_saved_in_floats_over_its_nvfp4_save(family, tmp_path):
    model = on_cpu(FAMILIES / family, dtype=torch.float16)
    wanted = logits(model)
    model.save_pretrained(tmp_path)
    assert fp4.dequantize_model(model) is model
    assert relative_error(logits(model), wanted) < 0.01
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert not (tmp_path / "hf_quant_config.json").exists()
    plain = type(model).from_pretrained(tmp_path)
    assert classes_in(plain) == classes_in(model)
    assert torch.equal(logits(plain), logits(model))


@pytest.mark.parametrize("build", [tiny_gpt2, lambda: tiny_model("qwen3_moe", mlp_only_layers=[0])])
def test_a_converted_model_trains_and_converts_again(build, tmp_path):
    model = build()
    classes = classes_in(model)
    torch.save(fp4.quantize_model(model), tmp_path / "model.pt")
    model = torch.load(tmp_path / "model.pt", weights_only=False).bfloat16()
    wanted = logits(model)
    model.dequantize()
    assert classes_in(model) == classes
    assert not hasattr(model.config, "quantization_config") and not hasattr(model, "nvfp4_skipped")
    assert {id(vars(part).get("config", model.config)) for part in model.modules()} == {
        id(model.config)
    }
    model(TOKENS, labels=TOKENS).loss.backward()
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert relative_error(logits(fp4.quantize_model(model)), wanted) < 0.03


@pytest.mark.parametrize("build", [tiny_gpt2, lambda: tiny_model("qwen3_moe")])
def test_a_larger_model_around_it_draws_no_new_weights(build):
    model = fp4.quantize_model(build()).dequantize()
    wanted = logits(model)
    # A model's constructor ends with this call, which reaches the parts that it was given.
    model.init_weights()
    assert torch.equal(logits(model), wanted)


def test_what_is_kept_for_dequantizing_holds_no_weight():
    model = tiny_model("qwen3_moe", mlp_only_layers=[0])
    weights = [weakref.ref(value) for key, value in model.named_parameters() if "_proj" in key]
    fp4.quantize_model(model)
    gc.collect()
    assert weights and not any(weight() is not None for weight in weights)


def test_an_adapter_is_merged_afterwards():
    options = {"target_modules": ["c_proj"], "fan_in_fan_out": True, "init_lora_weights": False}
    model = fp4.quantize_model(peft.get_peft_model(tiny_gpt2(), peft.LoraConfig(**options)))
    wanted = logits(model)
    assert len(nvfp4_layers(model)) == 4
    fp4.dequantize_model(model)
    assert all(value.requires_grad == ("lora" in key) for key, value in model.named_parameters())
    assert relative_error(logits(model.merge_and_unload()), wanted) < 0.01


def adapted_after_conversion(model, targets):
    options = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(fp4.quantize_model(model), options).eval()


def test_a_later_adapter_on_gpt2_is_merged_into_an_ordinary_model(tmp_path):
    model = adapted_after_conversion(tiny_gpt2(), ["c_proj"])
    wanted = logits(model)
    merged = fp4.dequantize_model(model).merge_and_unload()
    assert not hasattr(merged, "hqq_quantized")
    merged.save_pretrained(tmp_path)
    assert relative_error(logits(type(merged).from_pretrained(tmp_path)), wanted) < 0.01


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"])
def test_unmerging_brings_no_nvfp4_layer_back(targets):
    model = adapted_after_conversion(tiny_model("llama").float(), targets)
    wanted = logits(model)
    model.merge_adapter()
    fp4.dequantize_model(model).unmerge_adapter()
    assert b"hybrid_fp4" not in pickle.dumps(model)
    assert not nvfp4_layers(model) and not hasattr(model.config, "quantization_config")
    assert relative_error(logits(model), wanted) < 0.01


def test_a_merged_layer_holds_no_codes():
    model = adapted_after_conversion(tiny_model("llama"), ["q_proj"])
    codes = weakref.ref(model.model.model.layers[0].self_attn.q_proj.base_layer.codes)
    model = model.merge_and_unload()
    gc.collect()
    assert codes() is None


def test_a_shared_layer_stays_shared_and_keeps_its_hooks():
    shared, calls = torch.nn.Linear(16, 16), []
    model = fp4.quantize_model(torch.nn.Sequential(shared, shared))
    handle = model[0].register_forward_hook(lambda module, *_: calls.append(type(module)))
    fp4.dequantize_model(model)(torch.ones(16))
    handle.remove()
    model(torch.ones(16))
    assert model[0] is model[1] and calls == [torch.nn.Linear] * 2


def test_a_changed_activation_is_kept():
    model = fp4.quantize_model(tiny_model("qwen3_moe", mlp_only_layers=[0]))
    dense, sparse = model.model.layers
    dense.mlp.activation = sparse.mlp.experts.activation = "relu"
    wanted = logits(model)
    assert relative_error(logits(model.dequantize()), wanted) < 0.01


@pytest.mark.parametrize(
    ("is_gated", "options"),
    [
        (True, {"activation": CLAMPED, "biases": (torch.ones(4, 32), None, torch.ones(4, 64))}),
        (True, {"weights_on_input": True}),
        (False, {"activation": "relu2"}),
    ],
)
def test_layers_that_replaced_nothing(is_gated, options):
    gate, up, down = random_weight(4, 32, 64), random_weight(4, 32, 64), random_weight(4, 64, 32)
    experts = fp4.nn.Experts(gate if is_gated else None, up, down, **options)
    ours = torch.nn.ModuleList([experts, random_mlp("16bit", "cpu")])
    floats = fp4.dequantize_model(copy.deepcopy(ours)).float()
    assert not nvfp4_layers(floats)
    x, (index, weights) = torch.randn(9, 64), random_routing(9, "cpu", 4)
    assert relative_error(floats[0](x, index, weights), ours[0](x, index, weights)) < 0.01
    x = torch.randn(9, ours[1].up_proj.in_features)
    assert relative_error(floats[1](x), ours[1](x)) < 0.01


def test_bad_input_changes_nothing():
    class Doubled(fp4.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    weight = random_weight(16, 16)
    model = torch.nn.Sequential(fp4.nn.Linear(weight), Doubled(weight))
    with pytest.raises(fp4.UnsupportedError, match="1 is a Doubled"):
        fp4.dequantize_model(model)
    assert len(nvfp4_layers(model)) == 2
    with pytest.raises(TypeError, match="holds layers"):
        fp4.dequantize_model(model[0])
    with pytest.raises(TypeError, match="dtype must be"):
        on_cpu(DATA / "modelopt").dequantize(torch.int8)
    with pytest.raises(ValueError, match="first quantize"):
        transformers.PreTrainedModel.dequantize(tiny_gpt2())
