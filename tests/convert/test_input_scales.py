"""Calibration gives W4A4 its input scales, and a save holds them in ModelOpt's format."""

import json

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    TOKENS,
    Export,
    assert_same_logits,
    nvfp4_layers,
    quiet,
    reloaded,
    tiny_model,
)

pytestmark = quiet

RANGE = 6 * 448
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 1, "intermediate_size_mlp": 64}


def calibrated(model, *inputs, **options):
    return fp4.quantize_model(model, activations="fp4", calibration=list(inputs), **options)


def scales_of(model):
    state = model.state_dict()
    return {key: float(state[key]) for key in state if key.endswith("input_scale")}


@pytest.mark.parametrize("method", ["amax", "mse"])
def test_the_scale_fits_the_largest_input_of_any_batch(device, method):
    x = torch.randn(3, 8, 32)
    x[1, 2, 3] = -40
    model = calibrated(nn.Sequential(nn.Linear(32, 16)).to(device), *x, method=method)
    assert float(model[0].input_scale) == pytest.approx(40 / RANGE)


def test_padding_and_w4a16_give_no_scale():
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    x = torch.tensor([2.0, 100.0]).view(1, 2, 1).expand(1, 2, 16)
    inputs = x, torch.tensor([[1, 0]])
    model = calibrated(Masked(nn.Linear(16, 16)), inputs)
    assert float(model[0].input_scale) == pytest.approx(2 / RANGE)
    model = fp4.quantize_model(Masked(nn.Linear(16, 16)), method="mse", calibration=[inputs])
    assert model[0].input_scale is None


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "llama4_text"])
def test_a_save_is_w4a4_in_modelopts_format(kind, tmp_path):
    model = calibrated(tiny_model(kind, **EXPERTS), TOKENS[:1, :2])
    assert_same_logits(model, reloaded(model, tmp_path, activations="fp4"))
    export = Export(tmp_path)
    side_file = json.loads((tmp_path / "hf_quant_config.json").read_text())
    for settings in (export.config["quantization_config"], side_file["quantization"]):
        assert settings["quant_algo"] == "NVFP4" and "dynamic_input_scales" not in settings
    starts = [key.removesuffix("weight_scale_2") for key in export.tensors if key.endswith("_2")]
    assert starts and all(export.tensors[f"{start}input_scale"] > 0 for start in starts)


def test_the_scale_of_an_expert_that_no_token_reached_does_not_clip_it():
    model, seen = tiny_model("mixtral", **EXPERTS).float(), []
    block = model.model.layers[0].mlp.experts
    with block.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments)):
        model(TOKENS[:1, :2])
    x, index, _ = seen
    idle = min({0, 1, 2, 3} - set(index.flatten().tolist()))
    block.gate_up_proj.data[idle] *= 5
    gate, up = (x @ block.gate_up_proj[idle].T).detach().chunk(2, 1)
    ours = calibrated(model, TOKENS[:1, :2]).model.layers[0].mlp.experts
    hidden = nn.functional.silu(gate) * up
    for part, inputs in ((ours.gate_proj, x), (ours.up_proj, x), (ours.down_proj, hidden)):
        torch.testing.assert_close(part.input_scale, (inputs.abs().amax() / RANGE).expand(4))


def test_layers_that_are_never_called():
    class Idle(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16)) for _ in range(2))
            self.spare = nn.Linear(16, 16)

        def forward(self, x):
            return self.experts[1](x)

    with pytest.warns(UserWarning, match="never reached spare, and"):
        model = calibrated(Idle(), torch.full((1, 16), 3.0))
    assert float(model.experts[0][0].input_scale) == pytest.approx(3 / RANGE)
    assert model.spare.input_scale is None and model.spare.activations == "fp4"


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "llama4_text"])
def test_layers_that_are_nvfp4_already_get_scales(kind):
    wanted = scales_of(calibrated(tiny_model(kind, num_hidden_layers=1, **EXPERTS), TOKENS))
    model = fp4.quantize_model(tiny_model(kind, num_hidden_layers=1, **EXPERTS))
    assert wanted and scales_of(calibrated(model, TOKENS)) == pytest.approx(wanted, rel=0.35)
    assert {layer.activations for layer in nvfp4_layers(model).values()} == {"fp4"}
