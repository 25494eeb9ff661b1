"""Padding does not count in calibration."""

import pytest
import torch
import transformers
from torch import nn

import hybrid_fp4 as fp4
from hybrid_fp4.convert.calibration import measure
from tests.support.adapters import adapted
from tests.support.checkpoints import TOKENS, logits, quiet, tiny_model, tiny_t5, tiny_whisper

pytestmark = quiet

LENGTHS = torch.tensor([[12], [5]])
MASK = (torch.arange(12) < LENGTHS).long()
SAMPLES = [TOKENS[:1], TOKENS[1:, :5]]
EXPERT_SIZES = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size_mlp": 64}


def importance(model, calibration):
    layers = [
        name
        for name, module in model.named_modules()
        if type(module) is nn.Linear or type(module).__name__.endswith("Experts")
    ]
    return measure(model, layers, calibration).importance


def assert_same_importance(model, padded, plain):
    torch.testing.assert_close(
        importance(model, padded), importance(model, plain), rtol=2e-3, atol=0
    )


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_oss", "llama4_text", "opt"])
@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": TOKENS, "attention_mask": MASK},
        transformers.BatchEncoding({"input_ids": TOKENS, "attention_mask": MASK.bool()}),
        (TOKENS, MASK),
        {"input_ids": TOKENS, "attention_mask": MASK, "labels": TOKENS},
        {"input_ids": torch.stack([TOKENS[0], TOKENS[1].roll(7)]), "attention_mask": MASK.flip(1)},
        # This one cannot be split, since its positions are for all samples.
        {"input_ids": TOKENS, "attention_mask": MASK, "position_ids": torch.arange(12)[None]},
    ],
    ids=["mapping", "encoding", "tuple", "labels", "left", "whole"],
)
def test_padding_does_not_count(kind, batch):
    assert_same_importance(tiny_model(kind, ffn_dim=64, **EXPERT_SIZES).float(), [batch], SAMPLES)


def test_padded_and_unpadded_calibration_give_one_model():
    models = [
        fp4.quantize_model(tiny_model("llama"), method="mse", calibration=calibration)
        for calibration in (SAMPLES, [{"input_ids": TOKENS, "attention_mask": MASK}])
    ]
    assert torch.equal(*map(logits, models))


def test_a_mask_of_four_dimensions():
    allowed = torch.ones(12, 12).tril().bool() & MASK.bool()[:, None, None]
    for mask in (allowed, torch.zeros(allowed.shape).masked_fill(~allowed, -1e30)):
        assert_same_importance(tiny_model("llama").float(), [(TOKENS, mask)], SAMPLES)


@pytest.mark.parametrize("by_labels", [False, True])
def test_the_encoder_and_the_decoder_each_have_their_padding(by_labels):
    targets = [TOKENS[:1, :5], TOKENS[1:]]
    name = "labels" if by_labels else "decoder_input_ids"
    batch = {"input_ids": TOKENS, "attention_mask": MASK}
    if by_labels:
        batch[name] = TOKENS.masked_fill(MASK.flip(0) == 0, -100)
    else:
        batch |= {name: TOKENS, "decoder_attention_mask": MASK.flip(0)}
    plain = [{"input_ids": x, name: y} for x, y in zip(SAMPLES, targets, strict=True)]
    assert_same_importance(tiny_t5(), [batch], plain)


def test_the_decoders_padding_does_not_hide_sound_of_the_same_length():
    sound = torch.randn(2, 16, 24)
    batch = {"input_features": sound, "decoder_input_ids": TOKENS, "decoder_attention_mask": MASK}
    plain = [
        {"input_features": clip[None], "decoder_input_ids": tokens}
        for clip, tokens in zip(sound, SAMPLES, strict=True)
    ]
    assert_same_importance(tiny_whisper(), [batch], plain)


def test_padding_in_a_model_of_the_users_own_and_under_an_adapter():
    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(16, 16)

        def forward(self, x, attention_mask=None):
            return self.proj(x)

    x = torch.randn(2, 12, 16)
    assert_same_importance(Pooling(), [(x, MASK)], [x[:1], x[1:, :5]])
    assert_same_importance(adapted("lora"), [(TOKENS, MASK)], SAMPLES)
