"""Real exports load as the model with decoded weights, and every tensor is accounted for."""

import copy

import pytest
import torch
import transformers
from transformers.utils import logging

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    EXPERT,
    FAMILIES,
    MLP,
    TOKENS,
    Export,
    loaded_logits,
    logits,
    modelopt_logits,
    quiet,
    reloaded,
    tiny_model,
    tools,
)
from tests.support.helpers import relative_error

pytestmark = quiet


def assert_loads_as_decoded(export, folder, device="cpu"):
    """In fp16, with weights large enough for every layer to move the logits."""
    export.config["dtype"] = "float16"
    for key, value in export.tensors.items():
        if key.endswith(("weight_scale_2", "weight_global_scale")):
            value *= 8 if key.endswith("2") else 1 / 8
    model = fp4.load_model(export.save(folder / "edited"), device=device, activations="16bit")
    assert relative_error(logits(model), logits(export.decoded_model(folder / "plain"))) < 4e-3


@tools
def test_an_export_as_it_was_written(tool, device, tmp_path):
    model = fp4.load_model(DATA / tool, device=device, activations="16bit")
    wanted = logits(Export(DATA / tool).decoded_model(tmp_path / "plain"))
    assert relative_error(logits(model), wanted) < 0.01
    dense, sparse = model.model.layers
    assert (type(dense.mlp), type(sparse.mlp.experts)) == (fp4.nn.GatedMLP, fp4.nn.Experts)
    assert list(model.nvfp4_skipped) == ["lm_head"]
    assert {tensor.device for tensor in (*model.parameters(), *model.buffers())} == {device}
    assert model.generate(TOKENS.to(device), max_new_tokens=3).shape == (2, 15)
    in_fp4 = fp4.load_model(DATA / tool, device=device, activations="fp4")
    assert 0.02 < relative_error(logits(in_fp4), wanted) < 0.25


@tools
def test_gate_and_up_keep_their_own_global_scales(tool, device, tmp_path):
    export = Export(DATA / tool)
    for key, value in export.tensors.items():
        if key.endswith(("gate_proj.weight_scale_2", "gate_proj.weight_global_scale")):
            value *= 3
    assert_loads_as_decoded(export, tmp_path, device)


@pytest.mark.parametrize("plain", [f"{MLP}.up_proj.", "model.layers.1.mlp.experts."])
def test_layers_that_were_left_unquantized(plain, tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors = {k: v for k, v in export.tensors.items() if not k.startswith(plain)}
    export.tensors |= {k: v * 8 for k, v in Export(DATA / "bf16").tensors.items() if plain in k}
    assert_loads_as_decoded(export, tmp_path)


def test_the_state_is_the_checkpoints_own():
    state, tensors = (
        fp4.load_model(DATA / "modelopt", device="cpu").state_dict(),
        Export(DATA / "modelopt").tensors,
    )
    assert state.keys() == tensors.keys()
    assert all(state[key].float().equal(value.float()) for key, value in tensors.items())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, "float64"])
def test_a_dtype_that_our_layers_cannot_take_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        fp4.load_model(DATA / "modelopt", dtype=dtype)


def test_transformers_switch_turns_the_progress_bar_off(
    capsys,
):
    for is_on in (False, True):
        (logging.enable_progress_bar if is_on else logging.disable_progress_bar)()
        fp4.load_model(DATA / "modelopt", device="cpu")
        assert ("Loading NVFP4" in capsys.readouterr().err) == is_on


def test_no_code_of_a_checkpoint_runs(tmp_path):
    export = Export(DATA / "modelopt")
    export.config["auto_map"] = {"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"}
    export.config["attn_implementation"] = export.config["_attn_implementation"] = "unknown"
    (tmp_path / "own.py").write_text("raise SystemExit")
    assert fp4.load_model(export.save(tmp_path)).config._attn_implementation == "sdpa"
    export.config["model_type"] = "own"
    with pytest.raises(fp4.UnsupportedError, match="own code is never run"):
        fp4.load_model(export.save(tmp_path))


def test_a_checkpoint_with_no_quantized_layer_is_a_plain_model(tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors = Export(DATA / "bf16").tensors
    model = fp4.load_model(export.save(tmp_path), device="cpu")
    assert model.nvfp4_activations is None and not hasattr(model.config, "quantization_config")
    wanted = transformers.AutoModelForCausalLM.from_pretrained(DATA / "bf16")
    assert torch.equal(logits(model), logits(wanted))


def test_tensors_that_go_unused_do_not_block_the_load(tmp_path):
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
    assert torch.equal(loaded_logits(export, tmp_path), modelopt_logits())
    export.tensors["model.layers.5.mlp.up_proj.weight"] = torch.ones(2, 2)
    with pytest.raises(fp4.UnsupportedError, match=r"layers\.5"):
        loaded_logits(export, tmp_path)


def test_a_layer_that_the_config_does_not_count_is_no_draft(tmp_path):
    export = Export(DATA / "modelopt")
    export.config["num_hidden_layers"] = 1
    with pytest.raises(fp4.UnsupportedError, match=r"cannot apply .*layers\.1\."):
        loaded_logits(export, tmp_path)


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


def test_a_loaded_model_can_be_copied_pickled_cast_and_compiled(tmp_path):
    model = fp4.load_model(FAMILIES / "nemotron-relu2", device="cpu")
    torch.save(model, tmp_path / "model.pt")
    for other in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert torch.equal(logits(other), logits(model))
    assert logits(model.half()).isfinite().all()
    layer, x = model.model.layers[0].mixer.out_proj, TOKENS.repeat(1, 6)[:, :64].half()
    assert layer.weight.dtype is torch.float16
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize("kind", ["gpt_neox", "granitemoe", "phimoe"])
@pytest.mark.parametrize("old_names", [True, False])
def test_tensors_that_transformers_has_renamed(kind, old_names, tmp_path):
    model = fp4.quantize_model(tiny_model(kind, num_local_experts=4))
    model.save_pretrained(tmp_path, save_original_format=old_names)
    assert (set(Export(tmp_path).tensors) != set(model.state_dict())) == old_names
    assert torch.equal(logits(fp4.load_model(tmp_path, device="cpu")), logits(model))


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    fp4.quantize_model(tiny_model("gpt_neox")).save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.tensors["lm_head.weight"] = -export.tensors["embed_out.weight"]
    with pytest.raises(ValueError, match=r"lm_head\.weight twice"):
        fp4.load_model(export.save(tmp_path))
