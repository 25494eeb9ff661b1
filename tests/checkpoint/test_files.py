"""Which files of a folder or a hub model are read, and how a bad one is named."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoModelForCausalLM

import hybrid_fp4 as fp4
from tests.support.checkpoints import DATA, Export, logits, modelopt_logits, on_cpu, quiet, reloaded

pytestmark = quiet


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
def test_saving_over_shards_that_transformers_does_not_delete(main, tmp_path):
    export = Export(DATA / "modelopt")
    norm = {"model.norm.weight": export.tensors.pop("model.norm.weight")}
    (export.save(tmp_path) / "model.safetensors").rename(tmp_path / main)
    safetensors.torch.save_file(norm, tmp_path / "rest.safetensors")
    weight_map = dict.fromkeys(export.tensors, main) | dict.fromkeys(norm, "rest.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    model = fp4.load_model(tmp_path, device="cpu")
    assert torch.equal(logits(model), modelopt_logits())
    model.model.norm.weight.mul_(2)
    assert torch.equal(logits(reloaded(model, tmp_path)), 2 * modelopt_logits())


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_shard_of_zeros_is_named(number, tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    shard = folder / f"model-0000{number}-of-00004.safetensors"
    content = shard.read_bytes()
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    shard.write_bytes(header.ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=f"{shard.name} is damaged"):
        fp4.load_model(folder)


def test_a_mistyped_relative_folder(monkeypatch):
    def download(name, **options):
        raise LocalEntryNotFoundError("not in the cache")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(FileNotFoundError, match=r"tests/dta is no folder in .*not in the cache"):
        fp4.load_model("tests/dta")


def test_a_hub_name(monkeypatch):
    patterns = []

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("owner/model", "v1")
        patterns.extend(allow_patterns)
        return DATA / "modelopt"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert fp4.load_model("owner/model", revision="v1").name_or_path == "owner/model"
    shards = {path.name for path in (DATA / "modelopt").glob("*.safetensors")}
    assert {name for name in patterns if not name.endswith(".json")} == {
        *shards,
        "model.safetensors",
    }
    with pytest.raises(FileNotFoundError, match="no folder"):
        fp4.load_model("./absent")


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


def test_shards_win_over_the_single_file_that_they_replaced(tmp_path):
    fp4.register_with_transformers()
    model = on_cpu(DATA / "modelopt")
    model.save_pretrained(tmp_path)
    model.model.norm.weight.mul_(2)
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_a_stale_copy_of_a_tensor_in_another_shard_is_never_taken(tmp_path):
    fp4.register_with_transformers()
    folder, key = shutil.copytree(DATA / "modelopt", tmp_path / "copy"), "model.embed_tokens.weight"
    shard, right = folder / "model-00004-of-00004.safetensors", Export(folder).tensors[key]
    tensors, wanted = safetensors.torch.load(shard.read_bytes()), logits(on_cpu(folder))
    safetensors.torch.save_file(tensors | {key: right}, shard)
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(folder)), wanted)
    safetensors.torch.save_file(tensors | {key: -right}, shard)
    assert torch.equal(logits(on_cpu(folder)), wanted)
    with pytest.raises(ValueError, match=f"{shard.name} differ in {key}"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_hub_options_reach_the_download(monkeypatch):
    def download(name, allow_patterns, **options):
        assert options == {"revision": None, "token": "made up", "local_files_only": True}
        assert "modelopt/config.json" in allow_patterns
        return DATA

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    model = on_cpu("owner/model", token="made up", local_files_only=True, subfolder="modelopt")
    assert model.nvfp4_activations == "16bit"
