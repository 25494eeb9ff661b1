"""Models whose own code reads the weight of a linear layer."""

import pytest
import torch
from torch import nn

import hybrid_fp4 as fp4
from tests.support.checkpoints import Export, loaded_logits, logits, quiet, reloaded, tiny_model
from tests.support.helpers import relative_error

pytestmark = quiet


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mamba2", {"num_heads": 4, "n_groups": 1, "state_size": 16, "chunk_size": 8}),
        ("mamba", {"time_step_rank": 16}),
        ("hunyuan_v1_moe", {"num_experts": 2, "moe_topk": 2}),
    ],
)
def test_models_that_read_a_weight_or_save_an_infinity(kind, options, tmp_path):
    model = tiny_model(kind, tie_word_embeddings=False, **options)
    original = logits(model)
    fp4.quantize_model(model, ignore=[])
    assert isinstance(model.get_output_embeddings(), fp4.nn.Linear)
    assert relative_error(logits(model), original) < 0.4
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    assert logits(model.bfloat16()).isfinite().all()


def test_a_checkpoint_that_quantized_a_weight_which_the_model_multiplies_itself(tmp_path):
    model = fp4.quantize_model(tiny_model("mamba", time_step_rank=16))
    name = "backbone.layers.0.mixer.dt_proj"
    assert model.nvfp4_skipped[name] == "its parent reads the weight itself"
    weight = model.get_submodule(name).weight
    layer = fp4.nn.Linear(fp4.quantize(weight))
    weight.data.copy_(layer.weight.dequantize())
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.tensors |= layer.state_dict(prefix=f"{name}.")
    assert torch.equal(loaded_logits(export, tmp_path), logits(model))


def test_a_weight_that_the_model_changes_in_place_is_left_alone():
    model = fp4.quantize_model(tiny_model("rwkv", rescale_every=1))
    assert "rwkv.blocks.1.attention.output" in model.nvfp4_skipped
    assert logits(model).isfinite().all()


class Attention(nn.Module):
    """As in diffusers, another object calls the layers."""

    def __init__(self):
        super().__init__()
        self.to_q, self.to_k = nn.Linear(16, 16), nn.Linear(16, 16)
        self.processor = lambda attention, x: attention.to_q(x) + attention.to_k(x)

    def forward(self, x):
        return self.processor(self, x)

    def fuse_projections(self):
        self.joined = torch.cat([self.to_q.weight.data, self.to_k.weight.data])

    def doubled(self):
        return 2 * self.to_q.weight

    def reset(self):
        nn.init.zeros_(self.to_q.weight)


def test_a_read_that_no_call_reaches_spares_nothing():
    model = Attention()
    x = torch.randn(4, 16)
    wanted = model(x)
    assert fp4.quantize_model(model).nvfp4_skipped == {}
    assert relative_error(model(x), wanted) < 0.2
    assert torch.equal(model.doubled(), 2 * model.to_q.weight.dequantize())
    with pytest.raises(fp4.UnsupportedError, match="cannot change"):
        model.reset()


def test_a_read_that_a_call_reaches_through_other_methods_spares_the_layer():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = Attention()

        def forward(self, x):
            return self.prepare()(x)

        def prepare(self):
            [part.fuse_projections() for part in self.children()]
            return self.attention

    assert list(fp4.quantize_model(Block()).nvfp4_skipped) == ["attention.to_q", "attention.to_k"]


def test_a_layer_that_is_called_and_whose_data_is_read_is_spared():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(16, 16)

        def forward(self, x):
            return self.proj(x) / self.proj.weight.data.abs().max()

    assert list(fp4.quantize_model(Scaled()).nvfp4_skipped) == ["proj"]
