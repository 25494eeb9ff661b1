"""Conversion in place, and the way back in through `load_model`."""

import copy
import re

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import DATA, TOKENS, Export, logits, tiny_model
from tests.support.helpers import relative_error
from tests.support.layers import unusual_experts


@pytest.mark.filterwarnings("ignore:quantize_model left alone")
@pytest.mark.parametrize(
    ("kind", "options", "fused"),
    [
        ("llama", {"tie_word_embeddings": True}, fp4.nn.GatedMLP),
        ("llama", {"mlp_bias": True, "attention_bias": True}, fp4.nn.Linear),
        ("qwen3", {}, fp4.nn.GatedMLP),
        ("gemma2", {}, fp4.nn.GatedMLP),
        ("qwen3_moe", {}, fp4.nn.Experts),
        ("mixtral", {"num_local_experts": 2}, fp4.nn.Experts),
    ],
)
def test_a_model_converts_saves_and_loads(kind, options, fused, tmp_path):
    model = tiny_model(kind, **options)
    original = logits(model)
    assert fp4.quantize_model(model) is model
    assert any(isinstance(module, fused) for module in model.modules())
    assert [name for name, one in model.named_modules() if type(one) is nn.Linear] == ["lm_head"]
    assert 0.02 < relative_error(logits(model), original) < 0.4

    model.save_pretrained(tmp_path / "saved")
    export = Export(tmp_path / "saved")
    if kind == "mixtral":
        for new, old in (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")):
            export.tensors = {
                key.replace(new, old).replace(".mlp.", ".block_sparse_moe."): value
                for key, value in export.tensors.items()
            }
    for folder in (tmp_path / "saved", export.save(tmp_path / "renamed")):
        loaded = fp4.load_model(folder, device="cpu")
        assert torch.equal(logits(loaded), logits(model))
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == model.config.tie_word_embeddings
    assert relative_error(logits(model), logits(export.decoded_model(tmp_path / "plain"))) < 4e-3


@pytest.mark.filterwarnings("ignore:quantize_model left alone")
@pytest.mark.parametrize("kind", ["gpt_neox", "granitemoe", "phimoe"])
@pytest.mark.parametrize("old_names", [True, False])
def test_tensors_that_transformers_has_renamed(kind, old_names, tmp_path):
    model = fp4.quantize_model(tiny_model(kind, num_local_experts=4))
    model.save_pretrained(tmp_path, save_original_format=old_names)
    assert (set(Export(tmp_path).tensors) != set(model.state_dict())) == old_names
    assert torch.equal(logits(fp4.load_model(tmp_path, device="cpu")), logits(model))


def test_a_tensor_under_both_of_its_names_is_refused(tmp_path):
    fp4.quantize_model(tiny_model("gpt_neox")).save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.tensors["lm_head.weight"] = -export.tensors["embed_out.weight"]
    with pytest.raises(ValueError, match=r"lm_head\.weight twice"):
        fp4.load_model(export.save(tmp_path))


def test_a_whole_model_compiles():
    model = fp4.quantize_model(tiny_model("llama"), activations="fp4")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(TOKENS, use_cache=False).logits, logits(model))


class Mlp(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.gate, self.gate_proj, self.up_proj, self.down_proj = (
            nn.Linear(32, 32, bias=False) for _ in range(4)
        )
        self.body = body

    def forward(self, x):
        return self.down_proj(self.body(self.gate_proj(x), self.up_proj(x)))


@pytest.mark.parametrize(
    ("body", "activation"),
    [
        (lambda gate, up: nn.functional.silu(gate) * up, "silu"),
        (lambda gate, up: up * nn.functional.gelu(gate, approximate="tanh"), "gelu_tanh"),
        (lambda gate, up: nn.functional.silu(up) * gate, None),
        (lambda gate, up: nn.functional.silu(gate) * up.clamp(max=7), None),
        (lambda gate, up: nn.functional.relu6(gate) * up, None),
        (lambda gate, up: nn.functional.silu(gate) + up, None),
    ],
)
def test_only_a_true_gated_mlp_is_fused(body, activation):
    model = nn.Sequential(Mlp(body))
    del model[0].gate
    assert getattr(fp4.quantize_model(model)[0], "activation", None) == activation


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


def test_experts_with_another_gate_are_left_alone_and_refused(tmp_path):
    model = tiny_model("qwen3_moe", hidden_act="tanh")
    with pytest.warns(UserWarning, match="Qwen3MoeExperts"):
        fp4.quantize_model(model).save_pretrained(tmp_path)
    assert torch.equal(logits(fp4.load_model(tmp_path, device="cpu")), logits(model))
    export = Export(DATA / "modelopt")
    export.config["hidden_act"] = "tanh"
    with pytest.raises(fp4.UnsupportedError, match=r"experts\.0\.down_proj.*no NVFP4 layer"):
        fp4.load_model(export.save(tmp_path))


def test_a_bad_weight_changes_nothing():
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).requires_grad_(False)
    model[1].weight[3, 3] = torch.inf
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"1\.weight must be finite"):
        fp4.quantize_model(model)
    assert torch.equal(model[0].weight, before[0].weight)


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
