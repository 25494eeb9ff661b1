"""The layers that `quantize_model` leaves alone without being asked."""

import copy

import pytest
import torch
import transformers
from torch import nn
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    TOKENS,
    Export,
    logits,
    nvfp4_layers,
    quiet,
    tiny_model,
    tiny_t5,
    tiny_whisper,
)
from tests.support.helpers import relative_error

pytestmark = quiet


@pytest.mark.parametrize(
    ("kind", "router"), [("qwen2_moe", "shared_expert_gate"), ("hunyuan_v1_moe", "gate.wg")]
)
def test_a_linear_router_stays_unquantized(kind, router):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32, "num_experts": 4}
    model, name = fp4.quantize_model(tiny_model(kind, **sizes)), f"model.layers.0.mlp.{router}"
    assert "router" in model.nvfp4_skipped[name]
    assert name in model.config.quantization_config["ignore"]
    assert isinstance(model.model.layers[0].mlp.experts, fp4.nn.Experts)


def test_layers_whose_codes_would_not_survive_saving_are_left_alone():
    model = tiny_model("qwen3_moe")
    model._weight_conversions = [
        WeightRenaming("o_matrix", "o_proj.weight"),
        WeightConverter("w2", "down_proj", operations=[Transpose()]),
    ]
    skipped = fp4.quantize_model(model).nvfp4_skipped
    assert "on saving" in skipped[f"{ATTENTION}.o_proj"]
    assert "on saving" in skipped["model.layers.0.mlp.experts"]


def t5_logits(model):
    return model(TOKENS, decoder_input_ids=TOKENS).logits.detach()


@pytest.fixture
def t5_folder(tmp_path):
    """Its feed-forward layers give values beyond fp16."""
    model = tiny_t5()
    for name, parameter in model.named_parameters():
        if name.endswith("wo.weight"):
            parameter.data *= 2**17
    model.save_pretrained(tmp_path / "t5")
    return tmp_path / "t5"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_that_the_model_keeps_in_fp32_is_spared(t5_folder, dtype):
    model = transformers.T5ForConditionalGeneration.from_pretrained(t5_folder, dtype=dtype)
    wanted, skipped = copy.deepcopy(model), fp4.quantize_model(model).nvfp4_skipped
    assert skipped["decoder.block.0.layer.2.DenseReluDense.wo"] == "the model keeps it in fp32"
    for name, layer in nvfp4_layers(model).items():
        wanted.get_submodule(name).weight.data = layer.weight.dequantize(dtype)
    assert relative_error(t5_logits(model), t5_logits(wanted)) < 0.02


def test_a_checkpoint_that_quantized_such_a_layer_does_not_overflow(t5_folder, tmp_path):
    t5 = transformers.T5ForConditionalGeneration
    model = fp4.quantize_model(t5.from_pretrained(t5_folder))
    for name in (name for name in model.nvfp4_skipped if name.endswith(".wo")):
        model.set_submodule(name, fp4.nn.Linear(fp4.quantize(model.get_submodule(name).weight)))
    model.save_pretrained(tmp_path)
    fp4.register_with_transformers()
    loaded = t5.from_pretrained(tmp_path, dtype=torch.float16)
    assert relative_error(t5_logits(loaded), t5_logits(model)) < 0.02


def test_the_fp32_list_of_any_class_is_heeded():
    class Diffusion(nn.ModuleDict):
        _keep_in_fp32_modules = ("time_embedder",)

    parts = {"time_embedder": nn.Sequential(nn.Linear(16, 16)), "time": nn.Linear(16, 16)}
    model = fp4.quantize_model(nn.Sequential(Diffusion(parts)))
    assert list(model.nvfp4_skipped) == ["0.time_embedder.0"]


@pytest.mark.filterwarnings("error:quantize_model found no layer")
@pytest.mark.parametrize("options", [{}, {"ignore": ["lm_head", "fc1"]}])
def test_a_head_of_another_name_stays_tied(options):
    model = fp4.quantize_model(tiny_whisper(), **options)
    assert model.proj_out.weight is model.get_input_embeddings().weight
    assert model.config.tie_word_embeddings


def test_any_layer_that_is_tied_to_an_embedding_is_spared():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8))
    model[2].weight = model[0].weight
    assert list(fp4.quantize_model(model).nvfp4_skipped) == ["2"]


@pytest.mark.parametrize("make", [tiny_whisper, tiny_t5])
def test_a_head_that_was_asked_for_is_converted_and_not_tied_again(make):
    model = fp4.quantize_model(make(), ignore=[])
    model.tie_weights()
    assert isinstance(model.get_output_embeddings().weight, fp4.NVFP4Tensor)


def test_experts_with_another_gate_are_left_alone_and_refused(tmp_path):
    model = tiny_model("qwen3_moe", hidden_act="tanh")
    with pytest.warns(UserWarning, match="Qwen3MoeExperts"):
        fp4.quantize_model(model).save_pretrained(tmp_path)
    assert torch.equal(logits(fp4.load_model(tmp_path, device="cpu")), logits(model))
    export = Export(DATA / "modelopt")
    export.config["hidden_act"] = "tanh"
    with pytest.raises(fp4.UnsupportedError, match=r"experts\.0\.down_proj.*no NVFP4 layer"):
        fp4.load_model(export.save(tmp_path))
