"""A merged layer becomes a float one that keeps the whole update, and unmerging is exact."""

import copy
import gc
import io
import weakref

import peft
import pytest
import torch
import transformers

import hybrid_fp4 as fp4
from tests.support.adapters import ADAPTERS, TARGETS, adapted, trained
from tests.support.checkpoints import (
    ATTENTION,
    MLP,
    logits,
    nvfp4_layers,
    quiet,
    reloaded,
    tiny_gpt2,
    tiny_model,
)
from tests.support.helpers import relative_error

pytestmark = quiet

Q_PROJ = f"{ATTENTION}.q_proj"


def with_lora(targets=TARGETS["target_modules"], **options):
    model = fp4.quantize_model(tiny_model("llama", attention_bias=True))
    return trained(model, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets, **options))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_the_merged_weight_is_the_sum_rounded_once(safe_merge):
    model = with_lora(["q_proj"], lora_bias=True)
    before, layer = logits(model), model.get_base_model().get_submodule(Q_PROJ)
    a, b = layer.lora_A["default"], layer.lora_B["default"]
    weight = layer.weight.dequantize(torch.float64) + 2 * b.weight.double() @ a.weight.double()
    model = model.merge_and_unload(safe_merge=safe_merge)
    merged = model.get_submodule(Q_PROJ)
    assert type(merged) is torch.nn.Linear and merged.weight.dtype is torch.float16
    torch.testing.assert_close(merged.weight.double(), weight, rtol=2**-11, atol=1e-7)
    assert relative_error(logits(model), before) < 0.005
    assert "merged" in model.nvfp4_skipped[Q_PROJ]


@pytest.mark.parametrize("method", ["lora", "ia3", "oft"])
@pytest.mark.parametrize("quantized_first", [False, True])
def test_a_merged_model_computes_what_the_adapted_one_did(method, quantized_first):
    if quantized_first:
        config = copy.deepcopy(ADAPTERS[method])
        config.modules_to_save = None
        model = trained(fp4.quantize_model(tiny_model("llama").float()), config)
    else:
        model = fp4.quantize_model(adapted(method))
    before = logits(model)
    with model.disable_adapter():
        assert relative_error(logits(model), before) > 0.05
    assert relative_error(logits(model.merge_and_unload()), before) < 0.01


def test_a_merged_model_is_saved_and_can_be_quantized_again(tmp_path):
    partly = with_lora().merge_and_unload()
    assert relative_error(logits(reloaded(partly, tmp_path / "partly")), logits(partly)) < 0.005
    model = with_lora("all-linear").merge_and_unload()
    assert model.nvfp4_activations is None and not hasattr(model.config, "quantization_config")
    model.save_pretrained(tmp_path / "floats")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    assert relative_error(logits(plain), logits(model)) < 0.005
    assert torch.equal(*(logits(fp4.quantize_model(own)) for own in (model, plain)))


@pytest.mark.filterwarnings("ignore:(fan_in_fan_out|Already following)")
@pytest.mark.parametrize("quantized_first", [False, True])
def test_gpt2_gets_its_transposed_layers_back(quantized_first, tmp_path):
    """The projection is square, so there a wrong order of its weight would raise nothing."""
    config = peft.LoraConfig(target_modules=["c_attn", "attn.c_proj"], init_lora_weights=False)
    model = trained(fp4.quantize_model(tiny_gpt2()) if quantized_first else tiny_gpt2(), config)
    model.add_adapter("other", config)
    model.base_model.set_adapter(["default", "other"])
    before = logits(model if quantized_first else fp4.quantize_model(model))
    model.merge_adapter(["default"])
    model = model.merge_and_unload(adapter_names=["other"])
    assert type(model.transformer.h[0].attn.c_proj) is transformers.Conv1D
    assert relative_error(logits(model), before) < 0.01
    assert relative_error(logits(reloaded(model, tmp_path)), before) < 0.01


@pytest.mark.parametrize("in_two_steps", [False, True])
def test_a_fully_merged_model_keeps_nothing_of_nvfp4(in_two_steps):
    model = with_lora("all-linear")
    codes = [weakref.ref(layer.codes) for layer in nvfp4_layers(model).values()]
    if in_two_steps:
        model.merge_adapter()
    model = model.unload() if in_two_steps else model.merge_and_unload()
    gc.collect()
    assert all(alive() is None for alive in codes)
    assert type(model.get_submodule(MLP)).__name__ == "LlamaMLP"
    assert model.nvfp4_activations is None and not hasattr(model.config, "quantization_config")


def test_unmerging_brings_back_the_nvfp4_layers():
    model = with_lora()
    before, layers = logits(model), nvfp4_layers(model)
    model.merge_adapter()
    assert len(nvfp4_layers(model)) == len(layers) - 6
    model.unmerge_adapter()
    assert nvfp4_layers(model) == layers and torch.equal(logits(model), before)


def test_a_merge_that_fails_leaves_the_layer():
    layer = with_lora().get_base_model().get_submodule(Q_PROJ)
    base = layer.base_layer
    layer.lora_B["default"].weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        layer.merge(safe_merge=True)
    assert layer.base_layer is base and not layer.merged


def test_what_was_merged_before_quantizing_cannot_be_taken_out():
    model = adapted("lora")
    model.merge_adapter()
    before = logits(fp4.quantize_model(model))
    with pytest.raises(fp4.UnsupportedError, match="before quantize_model"):
        model.unmerge_adapter()
    assert torch.equal(logits(model), before)


def test_a_model_whose_parameters_peft_cast_to_fp32():
    model = tiny_model("llama")
    fp4.quantize_model(model.model.layers)
    model = trained(peft.prepare_model_for_kbit_training(model), peft.LoraConfig(**TARGETS))
    before = logits(model)
    assert relative_error(logits(model.merge_and_unload()), before) < 0.01


def test_a_copy_merges_on_its_own_and_no_cycle_holds_a_layer():
    layer = with_lora().get_base_model().get_submodule(Q_PROJ)
    torch.save(layer, file := io.BytesIO())
    for other in (
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        other.merge()
        assert type(other.base_layer) is torch.nn.Linear and type(layer.base_layer) is fp4.nn.Linear
    alive = weakref.ref(other := copy.deepcopy(layer))
    gc.disable()
    try:
        del other
        assert alive() is None
    finally:
        gc.enable()


def test_transformers_draws_no_new_weight_for_a_merged_layer():
    model = with_lora(["q_proj"]).merge_and_unload()
    wanted = logits(model)
    model.init_weights()
    assert torch.equal(logits(model), wanted)
