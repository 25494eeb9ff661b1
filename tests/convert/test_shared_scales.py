"""Weights that serving engines join get one global scale."""

import pytest
import torch
import transformers
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import ATTENTION, DATA, Export, logits, quiet, reloaded, tiny_model
from tests.support.helpers import bits

pytestmark = quiet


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
    for layers in (
        [f"{ATTENTION}.{part}_proj" for part in "qkv"],
        [f"{expert}.w1", f"{expert}.w3"],
    ):
        assert len({tensors[f"{layer}.weight_scale_2"].item() for layer in layers}) == 1


def test_parts_that_were_quantized_apart_are_named():
    model = fp4.quantize_model(tiny_model("llama"), ignore=["v_proj"])
    with pytest.warns(UserWarning, match=f"{ATTENTION}.v_proj were not quantized in one call"):
        fp4.quantize_model(model)


@pytest.mark.parametrize(
    "names",
    [
        ("to_q", "to_k", "to_v"),
        ("add_q_proj", "add_k_proj", "add_v_proj"),
        ("q_lin", "k_lin", "v_lin"),
        ("q_a_proj", "kv_proj"),
        ("q_proj", "b_proj", "f_a_proj"),
    ],
)
def test_parts_that_engines_join_share_a_global_scale(names):
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in (*names, "to_out")})
    for layer, largest in zip(model.values(), (6, 3, 1.5, 0.75), strict=False):
        layer.weight.data[0, 0] = largest
    fp4.quantize_model(model)
    scales = [layer.global_scale.item() for layer in model.values()]
    assert scales[:-1] == [pytest.approx(1 / 448)] * len(names) and scales[-1] < 0.5 / 448
