"""The `lora` suite trains each contender, and reports what it measured."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench import training
from hybrid_fp4.bench.measure import WrongResultError
from hybrid_fp4.bench.report import Report
from tests.support.checkpoints import nvfp4_layers, tiny_model

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
SIZES |= {"model_type": "llama", "vocab_size": 128, "num_hidden_layers": 1}


def test_every_contender_is_trained_and_reported(device, monkeypatch):
    time_step, counts = training.time_step, []

    def counting(model, tokens):
        counts.append(len(nvfp4_layers(model)))
        return time_step(model, tokens)

    monkeypatch.setattr(training, "time_step", counting)
    row = training.compare("Tiny", SIZES, 32, device)
    assert counts[:2] == [0, 7]
    assert ("NF4" in row.microseconds) != any("NF4 was not run" in note for note in row.notes)
    text = Report("Some GPU", "fp4", {}, [row]).text("simple")
    assert "NVFP4 takes" in text and ("GiB" in text) == (device.type == "cuda")


def test_the_summary():
    steps = {"torch": training.Step(2e5, 30 << 30), "auto": training.Step(2.1e5, 21 << 30)}
    assert training.summary(steps, 12 << 30) == (
        "bf16 takes 200.0 ms and 30.00 GiB at its peak; NVFP4 takes 210.0 ms (1.050 times bf16's) "
        "and 21.00 GiB at its peak, which saves 75.0% of the converted weights' bf16 size."
    )


def test_a_step_that_learns_nothing_gets_no_time():
    model = fp4.quantize_model(tiny_model("llama", num_hidden_layers=1).bfloat16())
    torch.nn.init.zeros_(model.lm_head.weight)
    with pytest.raises(WrongResultError, match="did not lower the loss"):
        training.time_step(model, 8)
