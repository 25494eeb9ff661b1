"""`scripts/bench-serving.py` with real engines. On a CPU, its figures mean nothing."""

import json
import runpy
import subprocess
import sys

import pytest
import torch

from tests.in_vllm.engines import ENGINE
from tests.support.checkpoints import DATA
from tests.support.helpers import ROOT

SCRIPT = ROOT / "scripts/bench-serving.py"
WORK = ["decode:2x4+4", "prefill:1x8", "chat:2x4+2"]


def bench(tmp_path, model, *words, work=WORK):
    engine = {name: value for name, value in ENGINE.items() if name != "quantization"}
    command = [sys.executable, SCRIPT, model, "--contenders", *words, "--work", *work]
    command += ["--engine", json.dumps(engine | {"enforce_eager": True})]
    command += ["--seconds", "0", "--samples", "3", "--json", tmp_path / "report.json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    return finished, json.loads((tmp_path / "report.json").read_text())["results"]


@pytest.mark.full_only
def test_random_weights(tmp_path):
    options = "--together", "0.1", "--profile", WORK[0]
    finished, results = bench(tmp_path, "tiny", "ours-fp8", "bf16", *options)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith("tiny on CPU, vllm 0.")
    assert "| Tokens a second | ours-fp8 | bf16 |" in finished.stdout
    for result in results.values():
        assert [len(result["figures"][work]["samples"]) for work in WORK] == [3] * 3
        assert list(result["profiles"]) == WORK[:1]
    assert finished.stderr.rindex("is ready") < finished.stderr.index("has its figure")


@pytest.mark.full_only
def test_a_contender_that_cannot_start_does_not_cost_the_others(tmp_path):
    """vLLM has no NVFP4 kernels of its own for a CPU."""
    finished, results = bench(tmp_path, DATA / "modelopt", "stock", "ours")
    assert finished.returncode == 1 and "stock failed" in finished.stderr
    assert list(results) == ["ours"]
    assert results["ours"]["figures"][WORK[1]]["tokens_per_second"] > 0


@pytest.mark.full_only
def test_work_that_does_not_fit_the_cache_gives_no_figure(tmp_path):
    finished, results = bench(tmp_path, "tiny", "ours", work=["decode:4096x4+4"])
    assert finished.returncode == 1 and "blocks of KV cache" in finished.stderr
    assert not results


@pytest.mark.full_only
def test_random_weights_send_tokens_to_all_experts(monkeypatch, load_in_vllm, tmp_path):
    script = runpy.run_path(str(SCRIPT))
    monkeypatch.setattr(
        "vllm.model_executor.model_loader.dummy_loader.DummyModelLoader.load_weights",
        lambda _, model, __: script["fill_randomly"](model),
    )
    folder = script["write_config"]("tiny-moe", "nvfp4", tmp_path)
    model = load_in_vllm(folder, "fp4", load_format="dummy").model
    mlp, x = model.layers[0].mlp, model.embed_tokens(torch.arange(64))
    weights, index = mlp.gate(x)[0].softmax(-1).topk(2)
    assert len(index.unique()) == 8
    y = mlp.experts.routed_experts.forward_modular(x, weights, index.int())
    assert y.isfinite().all() and y.any(1).all()
