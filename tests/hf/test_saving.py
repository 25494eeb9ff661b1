"""A saved folder holds the model as it is at that moment, and all that its checkpoint held."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    FAMILIES,
    TOKENS,
    Export,
    assert_same_logits,
    loaded_logits,
    logits,
    on_cpu,
    quiet,
    reloaded,
    tiny_model,
)
from tests.support.helpers import bits, run_python

pytestmark = quiet

SIDE_FILE = "hf_quant_config.json"
KINDS = {
    "llama": {},
    "mixtral": {"num_local_experts": 2},
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 2, "intermediate_size_mlp": 64},
}
kinds = pytest.mark.parametrize("kind", KINDS)


def small(kind, **options):
    return tiny_model(kind, **KINDS[kind] | options)


def with_other_weights(model):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    return model


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def assert_holds(folder, tensors):
    saved = Export(folder).tensors
    for key, tensor in tensors.items():
        assert saved[key].dtype == tensor.dtype and bits(saved[key]).equal(bits(tensor)), key


def with_input_scales(model, only=""):
    state = model.state_dict()
    scaled = [key for key in state if key.endswith("weight_scale_2") and only in key]
    return state | {
        key.replace("weight_scale_2", "input_scale"): torch.tensor(0.002) for key in scaled
    }


@kinds
@pytest.mark.parametrize("ignore", [["lm_head"], [], ["experts", "q_proj"], ["*"]])
@pytest.mark.filterwarnings("ignore:quantize_model found no layer")
def test_the_given_state_is_saved_whichever_of_its_layers_are_nvfp4(kind, ignore, tmp_path):
    model = fp4.quantize_model(small(kind))
    other = fp4.quantize_model(with_other_weights(small(kind)), ignore=ignore)
    state = other.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    assert state.keys() == other.state_dict().keys()
    if ignore == ["*"]:
        assert settings_in(tmp_path) is None
        assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path), other)
    else:
        assert_same_logits(on_cpu(tmp_path), other)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text"])
def test_experts_that_cannot_be_fused_are_saved_one_by_one(kind, tmp_path):
    model = fp4.quantize_model(small(kind))
    state = model.state_dict()
    scales = [key for key in state if key.endswith("experts.1.up_proj.weight_scale_2")]
    model.load_state_dict(state | {key: state[key] * 2 for key in scales})
    assert_same_logits(reloaded(reloaded(model, tmp_path / "first"), tmp_path / "second"), model)


@pytest.mark.parametrize("part", ["", "model", "model.layers"])
def test_a_model_that_shares_the_config_is_untouched(part, tmp_path):
    model = small("llama", tie_word_embeddings=True)
    other, config = type(model)(model.config).eval(), model.config.to_dict()
    fp4.quantize_model(model.get_submodule(part), ignore=[])
    assert other.config.to_dict() == config
    assert model.model.layers[0].self_attn.config is model.model.config is model.config
    assert_same_logits(reloaded(model, tmp_path / "ours"), model)
    other.save_pretrained(tmp_path / "other")
    assert settings_in(tmp_path / "other") is None
    assert_same_logits(AutoModelForCausalLM.from_pretrained(tmp_path / "other"), other)


def test_a_float_model_from_a_converted_models_config_is_saved_as_floats(tmp_path):
    model = fp4.quantize_model(small("llama"))
    type(model)(model.config).save_pretrained(tmp_path)
    assert settings_in(tmp_path) is None


@kinds
@pytest.mark.parametrize("only", ["", "self_attn", "down_proj"])
def test_input_scales_that_came_after_the_conversion(kind, only, tmp_path):
    model = fp4.quantize_model(small(kind), activations="fp4")
    before = logits(model)
    model.load_state_dict(with_input_scales(model, only))
    assert not torch.equal(logits(model), before)
    assert_same_logits(reloaded(model, tmp_path, activations="fp4"), model)
    assert (settings_in(tmp_path)["quant_algo"] == "NVFP4") == (not only)


def test_input_scales_under_the_stale_config_of_an_earlier_release(tmp_path):
    model = fp4.quantize_model(small("llama"), activations="fp4")
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.tensors = with_input_scales(model)
    model.load_state_dict(export.tensors)
    assert_same_logits(on_cpu(export.save(tmp_path), activations="fp4"), model)


def test_layers_that_were_deleted_replaced_or_repeated(tmp_path):
    model = small("llama", num_hidden_layers=3, use_cache=False)
    fp4.quantize_model(model, ignore=["layers.1", "lm_head"], activations="fp4")
    layers = fp4.quantize_model(model).model.layers
    del layers[0]
    model.config.num_hidden_layers = 2
    layers[0].self_attn.o_proj = nn.Linear(64, 64, bias=False).half()
    layers[0].self_attn.k_proj = layers[0].self_attn.v_proj
    assert_same_logits(reloaded(model, tmp_path, activations="fp4"), model)
    assert settings_in(tmp_path)["ignore"] == [f"{ATTENTION}.o_proj", "lm_head"]


def test_the_config_names_layers_as_the_files_do(tmp_path):
    model = fp4.quantize_model(small("mixtral"), ignore=["self_attn"], activations="fp4")
    fp4.quantize_model(model)
    for renames in (True, False):
        model.save_pretrained(tmp_path, save_original_format=renames)
        assert_same_logits(on_cpu(tmp_path, activations="fp4"), model)
        assert all(
            f"{name}.weight" in Export(tmp_path).tensors for name in settings_in(tmp_path)["ignore"]
        )


@kinds
@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.1"])
def test_a_part_is_converted_and_the_whole_is_saved(kind, part, tmp_path):
    model = small(kind)
    fp4.quantize_model(model.get_submodule(part), activations="fp4")
    assert_same_logits(reloaded(model, tmp_path, activations="fp4"), model)


@kinds
def test_the_whole_is_converted_and_a_part_is_saved(kind, tmp_path):
    body = fp4.quantize_model(small(kind)).model
    body.save_pretrained(tmp_path)
    fp4.register_with_transformers()
    for loaded in (on_cpu(tmp_path), AutoModel.from_pretrained(tmp_path)):
        assert torch.equal(loaded(TOKENS).last_hidden_state, body(TOKENS).last_hidden_state)


def test_a_copy_saves_itself_and_a_save_leaves_the_model_as_it_was(tmp_path):
    model = fp4.quantize_model(small("gpt_oss"), activations="fp4")
    other = with_other_weights(copy.deepcopy(model))
    other.load_state_dict(with_input_scales(other))
    attributes, config = dict(vars(other)), other.config.to_dict()
    assert_same_logits(reloaded(other, tmp_path, activations="fp4"), other)
    assert (vars(other), other.config.to_dict()) == (attributes, config)


def test_a_pickle_saves_rightly_in_a_new_process(tmp_path):
    model = small("gpt_oss")
    fp4.quantize_model(model.model.layers)
    torch.save(model, tmp_path / "model.pt")
    script = "import torch; torch.load('model.pt', weights_only=False).save_pretrained('saved')"
    run_python("-c", script, cwd=tmp_path, PYTHONPATH=DATA.parents[1])
    assert_same_logits(on_cpu(tmp_path / "saved"), model)


def export_with_a_draft(tool):
    """The draft is a copy of the last layer, which has NVFP4 experts, with some tensors more."""
    export = Export(DATA / tool)
    export.config["num_nextn_predict_layers"] = 1
    export.config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
    extra = {
        "model.layers.2.eh_proj.weight": torch.randn(64, 128).bfloat16(),
        "mtp.layers.0.mlp.experts.gate_up_proj": torch.randn(2, 64, 64),
        "mtp.fc.weight": torch.randn(64, 64).to(torch.float8_e4m3fn),
        "mtp.fc.weight_scale": torch.tensor(0.5),
        f"{ATTENTION}.k_proj.k_scale": torch.tensor(0.25),
        "model.layers.1.self_attn.k_proj.k_scale": torch.tensor(0.75),
    }
    last = {key: tensor for key, tensor in export.tensors.items() if "layers.1." in key}
    export.tensors |= extra | {
        k.replace("layers.1.", "layers.2."): v.clone() for k, v in last.items()
    }
    return export, extra


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("size", ["1GB", "30KB"])
def test_what_loading_passed_over_is_saved_over_its_own_folder(tool, size, tmp_path):
    export, extra = export_with_a_draft(tool)
    fp4.register_with_transformers()
    model = on_cpu(export.save(tmp_path))
    for opened in (model, AutoModelForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model)):
        opened.save_pretrained(tmp_path, max_shard_size=size)
        assert_holds(tmp_path, extra)
        last = {k: v for k, v in Export(tmp_path).tensors.items() if "layers.1.mlp" in k}
        assert_holds(tmp_path, {k.replace("layers.1.", "layers.2."): v for k, v in last.items()})
        assert len(Export(tmp_path).tensors) == len(export.tensors)
        assert_same_logits(on_cpu(tmp_path), model)
    settings, side_file = settings_in(tmp_path), json.loads((tmp_path / SIDE_FILE).read_text())
    assert settings["kv_cache_scheme"] == {"num_bits": 8, "type": "float"}
    assert side_file["quantization"]["kv_cache_quant_algo"] == "FP8"
    assert {"model.layers.2.eh_proj", "mtp.layers.0.mlp.experts"} <= set(settings["ignore"])
    assert "model.layers.2.mlp.experts" not in settings["ignore"]


def test_what_was_passed_over_outlives_its_files_and_follows_a_deleted_layer(tmp_path):
    export, extra = export_with_a_draft("modelopt")
    model = on_cpu(export.save(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    del model.model.layers[0]
    model.config.num_hidden_layers, model.config.mlp_only_layers = 1, []
    model.config.use_cache = False
    fp4.quantize_model(model, ignore=[]).save_pretrained(tmp_path, state_dict=model.state_dict())
    moved = {
        f"{ATTENTION}.k_proj.k_scale": torch.tensor(0.75),
        "model.layers.1.eh_proj.weight": extra["model.layers.2.eh_proj.weight"],
    }
    assert_holds(tmp_path, moved)
    assert_same_logits(on_cpu(tmp_path), model)


def test_unused_input_scales_and_the_request_for_drafts_are_saved(tmp_path):
    export = Export(DATA / "modelopt")
    export.config["quantization_config"]["quant_algo"] = "W4A16_NVFP4"
    (export.save(tmp_path) / "generation_config.json").write_text('{"use_mtp": true}')
    model = on_cpu(tmp_path)
    model.save_pretrained(tmp_path)
    assert_holds(tmp_path, export.tensors)
    assert settings_in(tmp_path)["quant_algo"] == "W4A16_NVFP4"
    assert json.loads((tmp_path / "generation_config.json").read_text())["use_mtp"]
    fp4.quantize_model(model, activations="fp4")
    assert_same_logits(reloaded(model, tmp_path, activations="fp4"), model)


@pytest.mark.filterwarnings("ignore:.*leaves out")
@pytest.mark.parametrize("family", ["llama4", "qwen3.6-mixed"])
def test_a_model_without_its_tower_does_not_destroy_it(family, tmp_path):
    folder = shutil.copytree(FAMILIES / family, tmp_path / "source")
    fp4.register_with_transformers()
    model = AutoModelForCausalLM.from_pretrained(folder)
    with pytest.raises(ValueError, match="another folder"):
        model.save_pretrained(folder)
    assert Export(folder).config == Export(FAMILIES / family).config
    assert_same_logits(reloaded(model, tmp_path / "text"), model)


@pytest.mark.parametrize("ignore", [[], ["lm_head", "self_attn"]])
def test_the_side_file_agrees_with_the_config(ignore, tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    model = fp4.quantize_model(small("llama") if ignore else on_cpu(folder), ignore=ignore)
    model.save_pretrained(folder)
    settings, side = settings_in(folder), json.loads((folder / SIDE_FILE).read_text())
    assert side["quantization"]["quant_algo"] == settings["quant_algo"] != "NVFP4"
    assert side["quantization"]["exclude_modules"] == settings["ignore"]
    assert side["quantization"].get("quantized_layers") == settings.get("quantized_layers")
    export = Export(folder)
    del export.config["quantization_config"]
    assert_same_logits(on_cpu(export.save(folder)), model)
    small("llama").save_pretrained(folder)
    assert not (folder / SIDE_FILE).exists()


@pytest.mark.parametrize("variant", [None, "fp4"])
def test_no_replaced_weights_are_left_beside_the_new_ones(variant, tmp_path):
    fp4.register_with_transformers()
    for size in ("1GB", "30KB", "1GB"):
        model = fp4.quantize_model(with_other_weights(small("gpt_oss")))
        for folder in (tmp_path / "reused", tmp_path / size):
            model.save_pretrained(folder, max_shard_size=size, variant=variant)
        names = ({path.name for path in (tmp_path / name).iterdir()} for name in ("reused", size))
        assert next(names) == next(names)
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "reused", variant=variant)
        assert_same_logits(loaded, model)


def test_only_the_main_process_writes(tmp_path):
    fp4.quantize_model(small("llama")).save_pretrained(tmp_path, is_main_process=False)
    assert not list(tmp_path.iterdir())


def test_a_push_uploads_the_side_file(tmp_path, monkeypatch):
    uploads = []
    hub = SimpleNamespace(
        create_repo=lambda name, **options: SimpleNamespace(repo_id=name),
        create_commit=lambda operations, **options: uploads.append(
            {operation.path_in_repo for operation in operations}
        ),
    )
    card = SimpleNamespace(save=lambda path: None)
    for module in ("transformers.modeling_utils", "transformers.utils.hub"):
        monkeypatch.setattr(f"{module}.hf_api", lambda: hub)
        monkeypatch.setattr(f"{module}.create_and_tag_model_card", lambda *args, **options: card)
    model = fp4.quantize_model(small("llama"))
    model.save_pretrained(tmp_path, push_to_hub=True, repo_id="owner/model")
    model.push_to_hub("owner/model")
    assert [{SIDE_FILE, "config.json", "model.safetensors"} <= names for names in uploads] == [
        True
    ] * 2


def fill_fp8(module, name, block):
    """Gives an FP8 weight random values and scales, and returns what they stand for."""
    weight, scale = getattr(module, name), getattr(module, f"{name}_scale_inv")
    weight.data, scale.data = torch.randn(weight.shape).to(weight.dtype), torch.rand(scale.shape)
    gains = scale.data
    if block:
        gains = gains.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        gains = gains[..., : weight.shape[-2], : weight.shape[-1]]
    return (weight.data.float() * gains).half()


@pytest.mark.parametrize("block", [(64, 64), (80, 48), None])
@pytest.mark.parametrize("scheme", ["dynamic", "static"])
def test_an_fp8_layer_that_was_left_alone_keeps_its_values(block, scheme, tmp_path):
    model = small("llama")
    layer = model.model.layers[0].mlp.up_proj = FP8Linear(64, 96, block, scheme)
    wanted = fill_fp8(layer, "weight", block)
    loaded = reloaded(fp4.quantize_model(model), tmp_path)
    assert torch.equal(loaded.model.layers[0].mlp.up_proj.weight, wanted)
    assert "model.layers.0.mlp.up_proj" in settings_in(tmp_path)["ignore"]


def test_fp8_experts_that_were_left_alone_keep_their_values(tmp_path):
    model, block = small("mixtral"), (64, 64)
    experts = model.model.layers[0].mlp.experts = FP8Experts(model.config, block)
    wanted = {name: fill_fp8(experts, name, block) for name in ("gate_up_proj", "down_proj")}
    loaded = reloaded(fp4.quantize_model(model), tmp_path).model.layers[0].mlp.experts
    assert all(torch.equal(getattr(loaded, name), values) for name, values in wanted.items())


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(64, 64, dtype=torch.int8), "SCB": torch.ones(64)},
        {"qweight": torch.ones(8, 64, dtype=torch.int32), "scales": torch.ones(1, 64)},
        {"weight": torch.ones(64, 64), "weight_scale": torch.ones(1)},
        {"weight": torch.ones(64, 64).to(torch.float8_e4m3fn), "weight_scale": torch.ones(2, 2)},
    ],
)
def test_a_layer_of_another_format_is_refused_before_any_work(tensors, tmp_path):
    model, layer = small("llama"), nn.Module()
    for name, tensor in tensors.items():
        layer.register_buffer(name, tensor)
    model.set_submodule(f"{ATTENTION}.o_proj", layer)
    with pytest.raises(fp4.UnsupportedError, match=f"{ATTENTION}.o_proj"):
        fp4.quantize_model(model)
    assert type(model.get_submodule(ATTENTION).q_proj) is nn.Linear
    fp4.quantize_model(model, ignore=[f"{ATTENTION}.o_proj"])
    with pytest.raises(fp4.UnsupportedError, match=f"{ATTENTION}.o_proj"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_language_model_is_converted_and_the_image_text_model_is_saved(tmp_path):
    config = on_cpu(FAMILIES / "llama4").config
    del config.quantization_config
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    fp4.quantize_model(model.language_model, ignore=[])
    assert_same_logits(reloaded(model, tmp_path), model)
    assert "quantization_config" not in Export(tmp_path).config["text_config"]


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    model = fp4.quantize_model(tiny_model("llama", tie_word_embeddings=True), ignore=[])
    model.tie_weights()
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    assert export.config["tie_word_embeddings"] is False
    export.config["tie_word_embeddings"] = True
    assert torch.equal(loaded_logits(export, tmp_path), logits(model))
