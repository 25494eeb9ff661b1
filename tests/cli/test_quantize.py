"""`hybrid-fp4 quantize` refuses bad input before it works, and a failure leaves nothing behind."""

import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch

from hybrid_fp4.stream import output, quantize_checkpoint
from tests.support.checkpoints import ATTENTION, DATA, EXPERT, Export, on_cpu
from tests.support.quantizing import TEXT, contents, quantized, run_quantize, saved_source


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return saved_source(tmp_path_factory.mktemp("moe") / "source", "qwen3_moe")


@pytest.fixture(autouse=True)
def source(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(original.parent, tmp_path, dirs_exist_ok=True) / "source"


@pytest.fixture
def refused(tmp_path, capsys):
    def check(arguments, words):
        before = contents(tmp_path), set(tmp_path.rglob("*"))
        capsys.readouterr()
        assert run_quantize(*arguments.split()) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
        assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before

    return check


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("./nowhere out", "is no folder"),
        (". ../out", "has no config.json"),
        (f"{DATA / 'modelopt'} out", "quantized already"),
        ("source source", "outside the source"),
        ("source source/nvfp4", "outside the source"),
        ("source .", "no empty folder"),
        ("source text.txt", "no empty folder"),
        ("source text.txt/out", "cannot write under"),
        ("source new/out --ignore lm_head qproj", "qproj. Layers have names such as model.lay"),
        ("source out --ignore re:(", "malformed"),
        ("source out --ignore layers", "no layer of Qwen3MoeForCausalLM can be quantized"),
        ("source out --calibration absent.txt", "cannot read the calibration text"),
        ("source out --calibration text.txt --method amax", "has no effect"),
        ("source out --calibration text.txt --calibration-tokens 0", "must be positive"),
        ("source out --calibration-tokens 5", "needs --calibration"),
        ("source out --revision main", "is a folder"),
        (f"{DATA / 'bf16'} out --calibration text.txt", "needs a tokenizer"),
    ],
)
def test_bad_arguments(refused, arguments, words):
    refused(arguments, words)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("text.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("text.txt", b" \r\n", "is empty"),
        ("source/config.json", b"{", "not valid JSON"),
        ("source/config.json", b'{"model_type": "ours"}', "own code is never run"),
        ("source/model_index.json", b"{}", "a diffusers model"),
        ("source/adapter_config.json", b"{}", "Merge it"),
        ("source/model.safetensors", b"version https://git-lfs", "Git LFS pointer"),
    ],
)
def test_bad_files(refused, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    refused("source out --calibration text.txt", words)


@pytest.mark.parametrize(
    ("key", "tensor", "words"),
    [
        ("model.norm.weight", None, "lacks model.norm.weight"),
        (f"{EXPERT}.up_proj.weight", None, f"lacks {EXPERT}.up_proj"),
        (f"{EXPERT}.up_proj.weight", torch.ones(16, 64), "must be [32, 64]"),
        (f"{ATTENTION}.o_proj.weight", torch.ones(64, 32), "must be [64, 64]"),
        (f"{ATTENTION}.o_proj.weight", torch.ones(64, 64, dtype=torch.int8), "is I8"),
        ("model.layers.1.mlp.experts.8.up_proj.weight", torch.ones(32, 64), "has no expert for"),
    ],
)
def test_bad_tensors(refused, source, key, tensor, words):
    export = Export(source)
    export.tensors[key] = tensor
    export.tensors = {key: value for key, value in export.tensors.items() if value is not None}
    export.save(source)
    refused("source out", words)


def test_a_link_into_the_source(refused, tmp_path):
    (tmp_path / "link").symlink_to("source")
    refused("source link/out", "outside the source")


def test_a_full_disk(refused, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    refused("source out", "its disk has")


def test_another_run_is_left_alone(refused, tmp_path):
    with output.staged(tmp_path / "out") as folder:
        (folder / "0.part").write_text("theirs")
        refused("source out", "is writing to out")


def test_a_nan_stops_the_run_and_leaves_an_empty_folder_empty(source, tmp_path, capsys):
    export = Export(source)
    export.tensors[f"{EXPERT}.up_proj.weight"][3, 4] = torch.nan
    (tmp_path / "out").mkdir()
    assert run_quantize(export.save(source), "out") == 1
    assert "model.layers.1.mlp.experts.gate_up_proj must be finite" in capsys.readouterr().err
    assert os.listdir("out") == []


@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, torch.AcceleratorError])
def test_a_gpu_that_fails_points_to_the_cpu(monkeypatch, capsys, kind):
    def fail(*_):
        raise kind("CUDA error: out of memory\nFor debugging consider CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setattr(torch.nn.Linear, "forward", fail)
    assert run_quantize("source", "out", "--calibration", "text.txt") == 1
    assert capsys.readouterr().err.endswith("CUDA_VISIBLE_DEVICES=''. CUDA error: out of memory\n")
    assert not os.path.exists("out")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing(monkeypatch, request, number):
    # A shell's background job inherits an ignored SIGINT.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    monkeypatch.setattr(output.ShardWriter, "finish", lambda _: signal.raise_signal(number))
    assert run_quantize("source", "out") == 130
    assert not os.path.exists("out") and signal.getsignal(number) is usual


def test_what_a_killed_run_leaves_is_no_model_and_does_not_stop_the_next(tmp_path, monkeypatch):
    describe = quantize_checkpoint.config_entries

    def copy_as_it_is(*arguments):
        shutil.copytree("out", "killed")
        return describe(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(quantize_checkpoint, "config_entries", copy_as_it_is)
        wanted = contents(quantized("source", tmp_path / "out"))
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        on_cpu(tmp_path / "killed")
    (tmp_path / "killed/hybrid-fp4-unfinished/7.part").write_text("stale")
    assert contents(quantized("source", tmp_path / "killed")) == wanted
