"""Real exports load to the model with decoded weights, and everything else is refused by name."""

import json
import shutil

import pytest
import torch
from transformers.utils import logging

import hybrid_fp4 as fp4
from hybrid_fp4.checkpoint import w4a4
from hybrid_fp4.core.target import ARCHITECTURES
from tests.support.checkpoints import DATA, TOKENS, Export, logits
from tests.support.helpers import relative_error

tools = pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
MLP, EXPERT = "model.layers.0.mlp", "model.layers.1.mlp.experts.2"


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


def test_a_compressed_tensors_scale_divides(tmp_path):
    export = Export(DATA / "compressed-tensors")
    export.tensors[f"{MLP}.up_proj.weight_packed"].fill_(0x22)
    export.tensors[f"{MLP}.up_proj.weight_scale"].fill_(1)
    export.tensors[f"{MLP}.up_proj.weight_global_scale"].fill_(4)
    model = fp4.load_model(export.save(tmp_path))
    assert (model.get_submodule(MLP).up_proj.weight.dequantize() == 0.25).all()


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


def test_a_hub_name(monkeypatch):
    patterns = []

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("owner/model", "v1")
        patterns.extend(allow_patterns)
        return DATA / "modelopt"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert fp4.load_model("owner/model", revision="v1").name_or_path == "owner/model"
    shards = {path.name for path in (DATA / "modelopt").glob("*.safetensors")}
    assert {one for one in patterns if not one.endswith(".json")} == {*shards, "model.safetensors"}
    with pytest.raises(FileNotFoundError, match="no folder"):
        fp4.load_model("./absent")


def scale_bytes(value):
    return torch.full((32, 4), value, dtype=torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("key", "value", "error"),
    [
        (f"{EXPERT}.up_proj.input_scale", None, ValueError),
        (f"{EXPERT}.up_proj.weight", None, ValueError),
        (f"{MLP}.up_proj.weight_scale_2", None, ValueError),
        ("model.norm.weight", None, ValueError),
        ("model.norm.weight", torch.ones(3), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", scale_bytes(0x7F), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", scale_bytes(0xB8), ValueError),
        (f"{EXPERT}.up_proj.weight_scale", torch.ones(32, 4), ValueError),
        (f"{MLP}.up_proj.weight_scale_2", torch.tensor(torch.nan), ValueError),
        (f"{MLP}.up_proj.pre_quant_scale", torch.ones(64), fp4.UnsupportedError),
        (f"{MLP}.up_proj.svdquant_lora_a", torch.ones(4, 64), fp4.UnsupportedError),
        (f"{MLP}.up_proj.weight", torch.ones(96, 64).to(torch.float8_e4m3fn), fp4.UnsupportedError),
        (
            "model.layers.1.mlp.experts.down_proj",
            torch.ones(4, 32, 32).byte(),
            fp4.UnsupportedError,
        ),
    ],
)
def test_a_tensor_is_refused_by_name(key, value, error, tmp_path):
    export = Export(DATA / "modelopt")
    export.tensors = {k: v for k, v in (export.tensors | {key: value}).items() if v is not None}
    with pytest.raises(error, match=key.removeprefix("model.").removesuffix("down_proj")):
        fp4.load_model(export.save(tmp_path))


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


def test_a_bad_file_is_named(tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    shard, index = (
        folder / "model-00002-of-00004.safetensors",
        folder / "model.safetensors.index.json",
    )
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ValueError, match=shard.name):
        fp4.load_model(folder)
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ValueError, match=f"{shard.name} is .* a Git LFS pointer"):
        fp4.load_model(folder)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        fp4.load_model(folder)
    index.write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ValueError, match="beside it"):
        fp4.load_model(folder)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=f"but no {index.name}"):
        fp4.load_model(folder)
    for other in folder.glob("*.safetensors"):
        other.unlink()
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(fp4.UnsupportedError, match="only safetensors"):
        fp4.load_model(folder)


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
