"""The spellings of a quantization config that load, and those that are refused by name."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    Export,
    assert_same_logits,
    loaded_logits,
    logits,
    modelopt_logits,
    on_cpu,
    quiet,
    tools,
)

pytestmark = quiet


@pytest.mark.parametrize("key", ["swap_weight_nibbles", "scales_are_swizzled"])
def test_a_key_that_changes_the_meaning_is_refused_in_either_file(key, tmp_path):
    export = Export(DATA / "modelopt")
    export.config["quantization_config"][key] = True
    with pytest.raises(fp4.UnsupportedError, match=key):
        fp4.load_model(export.save(tmp_path))
    export.config["quantization_config"][key] = False
    assert torch.equal(loaded_logits(export, tmp_path), modelopt_logits())
    (tmp_path / "hf_quant_config.json").write_text(f'{{"quantization": {{"{key}": true}}}}')
    with pytest.raises(fp4.UnsupportedError, match=key):
        fp4.load_model(tmp_path)


def test_other_spellings_of_the_config_and_the_experts(tmp_path):
    export = Export(DATA / "modelopt")
    export.config |= {"dtype": "auto", "hidden_act": "SILU"}
    export.config["quantization_config"] = {
        "quant_algo": "MIXED_PRECISION",
        "group_size": "16",
        "quantized_layers": {f"{ATTENTION}.q_proj": {"quant_algo": "NVFP4", "group_size": "16"}},
    }
    export.tensors = {k.replace("mlp.experts", "moe.experts"): v for k, v in export.tensors.items()}
    assert torch.equal(loaded_logits(export, tmp_path), modelopt_logits())


@tools
def test_a_config_as_people_save_it(tool, tmp_path):
    folder = shutil.copytree(DATA / tool, tmp_path / "copy")
    for path in folder.glob("*.json"):
        text = path.read_text().replace("nvfp4-", "NVFP4-").replace('"NVFP4"', '"nvfp4"')
        path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(logits(fp4.load_model(folder)), logits(fp4.load_model(DATA / tool)))


def test_hf_quant_config_alone_and_scales_for_an_fp8_cache(tmp_path):
    export = Export(DATA / "modelopt")
    del export.config["quantization_config"]
    export.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)
    with pytest.raises(fp4.UnsupportedError, match="no NVFP4 checkpoint"):
        fp4.load_model(export.save(tmp_path))
    shutil.copy(DATA / "modelopt" / "hf_quant_config.json", tmp_path)
    assert torch.equal(logits(fp4.load_model(tmp_path)), logits(fp4.load_model(DATA / "modelopt")))


@pytest.mark.parametrize(
    ("tool", "change", "words"),
    [
        ("modelopt", {"quant_algo": "FP8"}, "FP8"),
        ("modelopt", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt", {"group_size": 32}, "group_size"),
        ("modelopt", {"quant_method": "gptq"}, "gptq"),
        ("compressed-tensors", {"transform_config": {"rotations": ["R1"]}}, "transform_config"),
        ("compressed-tensors", {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (
            "compressed-tensors",
            {"config_groups": {"late": {"weights": {"num_bits": 8, "type": "float"}}}},
            "late.*FP8",
        ),
    ],
)
def test_a_scheme_is_refused_by_name(tool, change, words, tmp_path):
    export = Export(DATA / tool)
    export.config["quantization_config"] |= change
    with pytest.raises(fp4.UnsupportedError, match=words):
        fp4.load_model(export.save(tmp_path))


def rotations(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return {"config_groups": {"R1": {"type": "hadamard", "apply": steps}}}


def test_rotations_that_are_folded_into_the_weights_load(tmp_path):
    export = Export(DATA / "compressed-tensors")
    folded = rotations("weight_input", "weight_output")
    export.config["quantization_config"]["transform_config"] = folded
    fp4.register_with_transformers()
    for model in (on_cpu(export.save(tmp_path)), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert_same_logits(model, on_cpu(DATA / "compressed-tensors"))


@pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("location", ["input", "output", "k_cache", "q_attn", None])
def test_rotations_that_run_in_each_call_are_refused(tool, location, tmp_path):
    export = Export(DATA / tool)
    export.config["quantization_config"]["transform_config"] = rotations("weight_input", location)
    with pytest.raises(fp4.UnsupportedError, match=f"transform_config.*R1.*{location}"):
        on_cpu(export.save(tmp_path))
