"""What the entry point does with the flag, and without it."""

import inspect
import json
import pickle
import shutil
import sys

import pytest
import vllm
from vllm.config import LoadConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.quantization.online import requantization

import hybrid_fp4 as fp4
from hybrid_fp4.vllm import hooks
from tests.support.checkpoints import DATA
from tests.support.helpers import ROOT


def quant_config(export, flag=None):
    arguments = EngineArgs(str(DATA / export), quantization=flag)
    return VllmConfig.get_quantization_config(arguments.create_model_config(), LoadConfig())


@pytest.mark.parametrize("export", ["modelopt", "compressed-tensors", "saved-by-cdb8361/model"])
def test_the_flag_alone_selects_us(export):
    theirs, ours = quant_config(export), quant_config(export, "hybrid_fp4")
    assert type(theirs).__module__.startswith("vllm.")
    assert type(ours) is not type(theirs) and isinstance(ours, type(theirs))
    assert ours.get_name() == theirs.get_name()
    assert pickle.loads(pickle.dumps(ours)).nvfp4_scheme == ours.nvfp4_scheme


def test_a_later_version_is_not_refused_by_its_number(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "9.1.0")
    assert type(quant_config("modelopt", "hybrid_fp4")).__module__.startswith("hybrid_fp4.")


def test_a_missing_import_is_named_and_matters_only_with_the_flag(monkeypatch):
    monkeypatch.delitem(sys.modules, "hybrid_fp4.vllm.configs", raising=False)
    monkeypatch.delattr(requantization, "skip_checkpoint_backend_selection")
    assert quant_config("modelopt").get_name() == "modelopt_fp4"
    with pytest.raises(fp4.UnsupportedError, match=r"in vLLM \S+: .*'skip_checkpoint_backend_sel"):
        quant_config("modelopt", "hybrid_fp4")


def test_a_hook_that_vllm_no_longer_calls_is_named(monkeypatch, tmp_path):
    source = inspect.getsource(routed_experts).replace("maybe_roundup_sizes", "padded_sizes")
    (tmp_path / "later.py").write_text(source)
    monkeypatch.setattr(routed_experts, "__file__", str(tmp_path / "later.py"))
    with pytest.raises(fp4.UnsupportedError, match="experts does not use maybe_roundup_sizes"):
        quant_config("modelopt", "hybrid_fp4")


def test_the_pinned_release_is_the_one_that_errors_recommend():
    pinned = (ROOT / "tests/in_vllm/requirements.txt").read_text().split()
    assert f"vllm=={hooks.NEWEST_TESTED}" in pinned


def test_a_checkpoint_that_is_not_quantized():
    assert quant_config("bf16") is None
    with pytest.raises(fp4.UnsupportedError, match="needs an NVFP4 checkpoint"):
        quant_config("bf16", "hybrid_fp4")


def test_a_key_that_only_the_side_file_has_is_refused(tmp_path):
    shutil.copy(DATA / "modelopt/config.json", tmp_path)
    side_file = {"quantization": {"quant_algo": "NVFP4", "swap_weight_nibbles": True}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(side_file))
    with pytest.raises(fp4.UnsupportedError, match="swap_weight_nibbles"):
        quant_config(tmp_path, "hybrid_fp4")


def test_an_export_with_its_settings_only_in_the_side_file(tmp_path):
    config = json.loads((DATA / "modelopt/config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    shutil.copy(DATA / "modelopt/hf_quant_config.json", tmp_path)
    ours = quant_config(tmp_path, "hybrid_fp4")
    assert type(ours) is type(quant_config("modelopt", "hybrid_fp4"))
    assert "lm_head" in ours.exclude_modules
