"""Checkpoints as people have them, and our own saves as loaders and engines need them."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

import hybrid_fp4 as fp4
from tests.support.checkpoints import DATA, FAMILIES, TOKENS, Export, logits, reloaded, tiny_model
from tests.support.helpers import bits, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:(hybrid_fp4 dequantized|quantize_model left alone)")

ATTENTION, EXPERT = "model.layers.0.self_attn", "model.layers.1.mlp.experts.2"


@pytest.fixture(scope="module")
def wanted():
    return logits(fp4.load_model(DATA / "modelopt", device="cpu"))


def loaded_logits(export, folder):
    return logits(fp4.load_model(export.save(folder), device="cpu", activations="16bit"))


def test_a_conversion_has_modelopts_bits_and_so_its_shared_scales(device, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(DATA / "bf16").to(device)
    fp4.quantize_model(model).save_pretrained(tmp_path)
    saved, exported = Export(tmp_path), Export(DATA / "modelopt")
    assert saved.tensors.keys() == {key for key in exported.tensors if "input_scale" not in key}
    assert [
        k for k, v in saved.tensors.items() if not bits(v).equal(bits(exported.tensors[k]))
    ] == []
    assert saved.config["quantization_config"]["ignore"] == ["model.layers.1.mlp.gate", "lm_head"]


def test_mse_shares_scales_too_and_keeps_the_exporters_names(tmp_path):
    model = tiny_model("minimax_m2", num_local_experts=2, num_experts_per_tok=1)
    fp4.quantize_model(model, method="mse")
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    tensors, expert = Export(tmp_path).tensors, "model.layers.0.block_sparse_moe.experts.1"
    for layers in ([f"{ATTENTION}.{one}_proj" for one in "qkv"], [f"{expert}.w1", f"{expert}.w3"]):
        assert len({tensors[f"{layer}.weight_scale_2"].item() for layer in layers}) == 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 8}),
        ("mamba", {"time_step_rank": 16}),
        ("hunyuan_v1_moe", {"num_experts": 2, "moe_topk": 2}),
    ],
)
def test_models_that_read_a_weight_or_save_an_infinity(kind, options, tmp_path):
    model = tiny_model(kind, tie_word_embeddings=False, **options)
    original = logits(model)
    fp4.quantize_model(model, ignore=[])
    assert isinstance(model.get_output_embeddings(), fp4.nn.Linear)
    assert relative_error(logits(model), original) < 0.4
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    assert logits(model.bfloat16()).isfinite().all()


def test_a_checkpoint_that_quantized_a_weight_which_the_model_multiplies_itself(tmp_path):
    model = fp4.quantize_model(tiny_model("mamba", time_step_rank=16))
    name = "backbone.layers.0.mixer.dt_proj"
    assert model.nvfp4_skipped[name] == "its parent reads the weight itself"
    weight = model.get_submodule(name).weight
    layer = fp4.nn.Linear(fp4.quantize(weight))
    weight.data.copy_(layer.weight.dequantize())
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.tensors |= layer.state_dict(prefix=f"{name}.")
    assert torch.equal(loaded_logits(export, tmp_path), logits(model))


def test_a_weight_that_the_model_changes_in_place_is_left_alone():
    model = fp4.quantize_model(tiny_model("rwkv", rescale_every=1))
    assert "rwkv.blocks.1.attention.output" in model.nvfp4_skipped
    assert logits(model).isfinite().all()


def test_a_checkpoint_with_no_quantized_layer_is_a_plain_model(tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors = Export(DATA / "bf16").tensors
    model = fp4.load_model(export.save(tmp_path), device="cpu")
    assert model.nvfp4_activations is None and not hasattr(model.config, "quantization_config")
    wanted = transformers.AutoModelForCausalLM.from_pretrained(DATA / "bf16")
    assert torch.equal(logits(model), logits(wanted))


def test_saving_over_the_folder_that_was_loaded(tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    model = fp4.load_model(folder, device="cpu")
    for size in ("1GB", "30KB", "1GB"):
        model.model.norm.weight.mul_(2)
        before = logits(model)
        model.save_pretrained(folder, max_shard_size=size)
        assert torch.equal(logits(model), before)
        model = fp4.load_model(folder, device="cpu")
        assert torch.equal(logits(model), before)


@pytest.mark.parametrize("main", ["model-00001-of-000002.safetensors", "model.safetensors"])
def test_saving_over_shards_that_transformers_does_not_delete(main, wanted, tmp_path):
    export = Export(DATA / "modelopt")
    norm = {"model.norm.weight": export.tensors.pop("model.norm.weight")}
    (export.save(tmp_path) / "model.safetensors").rename(tmp_path / main)
    safetensors.torch.save_file(norm, tmp_path / "rest.safetensors")
    weight_map = dict.fromkeys(export.tensors, main) | dict.fromkeys(norm, "rest.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    model = fp4.load_model(tmp_path, device="cpu")
    assert torch.equal(logits(model), wanted)
    model.model.norm.weight.mul_(2)
    assert torch.equal(logits(reloaded(model, tmp_path)), 2 * wanted)


def test_a_global_scale_for_each_row_saves_and_loads(tmp_path):
    model = fp4.quantize_model(tiny_model("llama"))
    attention = model.get_submodule(ATTENTION)
    attention.o_proj = fp4.nn.Linear(fp4.quantize(torch.randn(64, 64), per_row=True))
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))


def test_parts_that_were_quantized_apart_are_named():
    model = fp4.quantize_model(tiny_model("llama"), ignore=["v_proj"])
    with pytest.warns(UserWarning, match=f"{ATTENTION}.v_proj were not quantized in one call"):
        fp4.quantize_model(model)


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


def test_w4a4_and_allow_fp8_can_be_had_again(tmp_path):
    model = fp4.quantize_model(tiny_model("llama"), activations="fp4", allow_fp8=True)
    loaded = reloaded(model, tmp_path, activations="fp4", allow_fp8=True)
    assert torch.equal(logits(loaded), logits(model))
    # Other engines would take "NVFP4" to mean that there are input scales.
    assert Export(tmp_path).config["quantization_config"]["quant_algo"] == "W4A16_NVFP4"
    for one in (model, loaded):
        assert one.model.layers[0].mlp.allow_fp8 and one.get_submodule(ATTENTION).q_proj.allow_fp8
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


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    model = fp4.quantize_model(tiny_model("llama", tie_word_embeddings=True), ignore=[])
    model.tie_weights()
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    assert export.config["tie_word_embeddings"] is False
    export.config["tie_word_embeddings"] = True
    assert torch.equal(loaded_logits(export, tmp_path), logits(model))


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


@pytest.mark.parametrize("key", ["swap_weight_nibbles", "scales_are_swizzled"])
def test_a_key_that_changes_the_meaning_is_refused_in_either_file(key, wanted, tmp_path):
    export = Export(DATA / "modelopt")
    export.config["quantization_config"][key] = True
    with pytest.raises(fp4.UnsupportedError, match=key):
        fp4.load_model(export.save(tmp_path))
    export.config["quantization_config"][key] = False
    assert torch.equal(loaded_logits(export, tmp_path), wanted)
    (tmp_path / "hf_quant_config.json").write_text(f'{{"quantization": {{"{key}": true}}}}')
    with pytest.raises(fp4.UnsupportedError, match=key):
        fp4.load_model(tmp_path)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_shard_of_zeros_is_named(number, tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    shard = folder / f"model-0000{number}-of-00004.safetensors"
    content = shard.read_bytes()
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    shard.write_bytes(header.ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        fp4.load_model(folder)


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


def test_tensors_that_go_unused_do_not_block_the_load(wanted, tmp_path):
    export, fp8 = Export(DATA / "modelopt"), torch.ones(64, 64).to(torch.float8_e4m3fn)
    del export.tensors[f"{EXPERT}.up_proj.input_scale"]
    export.tensors |= {
        "model.layers.2.eh_proj.weight": fp8,
        "model.layers.2.eh_proj.weight_scale_inv": torch.ones(1, 1),
        "mtp.layers.0.mlp.experts.down_proj": fp8.clone(),
        f"{ATTENTION}.k_proj.k_bias": torch.ones(1),
        f"{ATTENTION}.v_proj.v_bias": torch.ones(1),
        f"{ATTENTION}.q_scale": torch.ones(1),
    }
    group = {"input_activations": {"num_bits": 8, "type": "float"}, "targets": ["Attention"]}
    export.config["quantization_config"]["config_groups"]["attention"] = group
    assert torch.equal(loaded_logits(export, tmp_path), wanted)
    export.tensors["model.layers.5.mlp.up_proj.weight"] = torch.ones(2, 2)
    with pytest.raises(fp4.UnsupportedError, match=r"layers\.5"):
        loaded_logits(export, tmp_path)


def test_a_layer_that_the_config_does_not_count_is_no_draft(tmp_path):
    export = Export(DATA / "modelopt")
    export.config["num_hidden_layers"] = 1
    with pytest.raises(fp4.UnsupportedError, match=r"cannot apply .*layers\.1\."):
        loaded_logits(export, tmp_path)


def test_other_spellings_of_the_config_and_the_experts(wanted, tmp_path):
    export = Export(DATA / "modelopt")
    export.config |= {"dtype": "auto", "hidden_act": "SILU"}
    export.config["quantization_config"] = {
        "quant_algo": "MIXED_PRECISION",
        "group_size": "16",
        "quantized_layers": {f"{ATTENTION}.q_proj": {"quant_algo": "NVFP4", "group_size": "16"}},
    }
    export.tensors = {k.replace("mlp.experts", "moe.experts"): v for k, v in export.tensors.items()}
    assert torch.equal(loaded_logits(export, tmp_path), wanted)


def test_other_spellings_of_an_image_text_model(tmp_path):
    export = Export(FAMILIES / "qwen3.6-mixed")
    wanted = loaded_logits(export, tmp_path)
    export.config["text_config"]["quantization_config"] = export.config.pop("quantization_config")
    for new, old in [
        ("model.language_model", "language_model.model"),
        ("lm_head", "language_model.lm_head"),
    ]:
        export.tensors = {key.replace(new, old): value for key, value in export.tensors.items()}
    model = fp4.load_model(export.save(tmp_path), device="cpu")
    assert torch.equal(logits(model), wanted)
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), wanted)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dtype": "int4"}, "dtype must be"),
        ({"hidden_act": "swishy"}, "hidden_act, 'swishy'"),
        ({"hidden_size": "wide"}, r"(?s)config\.json.*hidden_size"),
        ({"quantization_config": "nvfp4"}, "quantization_config is malformed"),
    ],
)
def test_a_bad_value_is_named(change, words, tmp_path):
    export = Export(DATA / "modelopt")
    export.config |= change
    with pytest.raises(ValueError, match=words):
        fp4.load_model(export.save(tmp_path))


def test_a_mistyped_relative_folder(monkeypatch):
    def download(name, **options):
        raise LocalEntryNotFoundError("not in the cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(FileNotFoundError, match=r"tests/dta is no folder in .*not in the cache"):
        fp4.load_model("tests/dta")


def test_a_loaded_model_can_be_copied_pickled_cast_and_compiled(tmp_path):
    model = fp4.load_model(FAMILIES / "nemotron-relu2", device="cpu")
    torch.save(model, tmp_path / "model.pt")
    for other in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(logits(other), logits(model))
    assert logits(model.half()).isfinite().all()
    layer, x = model.model.layers[0].mixer.out_proj, TOKENS.repeat(1, 6)[:, :64].half()
    assert layer.weight.dtype is torch.float16
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
