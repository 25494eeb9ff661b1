"""What `ignore` matches, and when `quantize_model` warns."""

import re

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import Mlp
from tests.support.layers import unusual_experts


def test_a_model_with_no_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer to convert"):
        fp4.quantize_model(nn.Sequential(nn.ReLU()))


@pytest.mark.parametrize("entry", ["mlp.gate", "gate", "*.g?te", r"re:.*\.gate"])
def test_ignore_matches_whole_parts_of_a_name(entry):
    model = fp4.quantize_model(nn.ModuleDict({"mlp": Mlp(torch.mul)}), ignore=[entry])
    assert list(model.nvfp4_skipped) == ["mlp.gate"]
    assert isinstance(model.mlp.gate_proj, fp4.nn.Linear)


def test_what_is_left_alone_is_reported():
    shared, hooked = nn.Linear(16, 16), nn.Linear(16, 16)
    hooked.register_forward_hook(lambda *arguments: None)
    model = nn.Sequential(shared, nn.Linear(20, 16), nn.Conv1d(16, 16, 1), hooked, shared)
    with pytest.warns(UserWarning, match=r"1 \(its K, 20.*Conv1d.*hooks"):
        fp4.quantize_model(model)
    assert list(model.nvfp4_skipped) == ["1", "2", "3"]
    assert model[0] is model[4]
    assert model.nvfp4_activations == model[0].activations == "16bit"


def model_with_names():
    parts = {"embed": nn.Embedding(4, 32), "mlp": Mlp(torch.mul), "norm": nn.LayerNorm(32)}
    return nn.ModuleDict(parts | {"lm_head": nn.Linear(32, 4)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("entry", ["lm-head", "lm_head,mlp", "lm_head.weight", "re:mlp", "re:gate"])
def test_an_entry_that_spares_nothing_is_named_before_any_change(entry):
    model = model_with_names()
    with pytest.raises(UserWarning, match=f"no layer for {re.escape(repr(entry))} in"):
        fp4.quantize_model(model, ignore=iter(["mlp.gate", entry]))
    assert type(model.lm_head) is nn.Linear


@pytest.mark.filterwarnings("error")
def test_entries_that_match_and_the_default_get_no_warning():
    model, ignore = model_with_names(), ["embed", "norm", "mlp", "mlp.gate", "re:lm_.*"]
    assert "lm_head" in fp4.quantize_model(model, ignore=ignore).nvfp4_skipped
    del model["lm_head"]
    assert fp4.quantize_model(model).nvfp4_skipped == {}
    assert fp4.quantize_model(model, ignore="mlp.gate").nvfp4_activations == "16bit"


@pytest.mark.filterwarnings("error")
def test_a_second_conversion_finds_nothing_to_do_or_to_report():
    experts = nn.ModuleList([unusual_experts("16bit", "cpu")])
    assert fp4.quantize_model(experts).nvfp4_skipped == {}
    model = fp4.quantize_model(nn.Sequential(nn.Linear(32, 32, bias=False)))
    layer = model[0]
    assert fp4.quantize_model(model)[0] is layer
