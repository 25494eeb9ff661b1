"""A saved model opens as the class that its config names, with the same results."""

import pytest
import torch
import transformers

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    TOKENS,
    Export,
    logits,
    nvfp4_layers,
    on_cpu,
    quiet,
    reloaded,
    tiny_gpt2,
    tiny_model,
    tiny_t5,
    tiny_whisper,
)
from tests.support.helpers import relative_error

pytestmark = quiet

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = {"input_ids": TOKENS}
AUDIO = {"input_features": torch.linspace(-1, 1, 2 * 16 * 24).view(2, 16, 24)}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 2 * 3 * 8 * 8).view(2, 3, 8, 8)}


def bert(name):
    return getattr(transformers, name)(transformers.BertConfig(vocab_size=128, **SIZES))


def vit(name):
    return getattr(transformers, name)(transformers.ViTConfig(image_size=8, patch_size=4, **SIZES))


MODELS = {
    "whisper": (tiny_whisper, AUDIO | {"decoder_input_ids": TOKENS}),
    "whisper's encoder": (lambda: tiny_whisper().model.encoder, AUDIO),
    "t5": (tiny_t5, TEXT | {"decoder_input_ids": TOKENS}),
    "t5's encoder": (lambda: transformers.T5EncoderModel(tiny_t5().config), TEXT),
    "bert": (lambda: bert("BertModel"), TEXT),
    "bert with no pooler": (lambda: bert("BertForMaskedLM").bert, TEXT),
    "bert for masks": (lambda: bert("BertForMaskedLM"), TEXT),
    "bert as a classifier": (lambda: bert("BertForSequenceClassification"), TEXT),
    "vit": (lambda: vit("ViTForImageClassification"), IMAGE),
    "vit with a mask token": (lambda: vit("ViTForMaskedImageModeling").vit, IMAGE),
    "gpt2": (tiny_gpt2, TEXT),
    "llama without its tied head": (
        lambda: tiny_model("llama", tie_word_embeddings=True).model,
        TEXT,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_saved_model_opens_as_its_class(name, tmp_path):
    build, inputs = MODELS[name]
    torch.manual_seed(0)
    model = fp4.quantize_model(build().eval())
    loaded = reloaded(reloaded(model, tmp_path / "first"), tmp_path / "second")
    assert type(loaded) is type(model)
    assert nvfp4_layers(model) and nvfp4_layers(loaded).keys() == nvfp4_layers(model).keys()
    assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])


def test_a_classifier_keeps_its_labels(tmp_path):
    model = fp4.quantize_model(bert("BertForTokenClassification"))
    model.config.id2label, model.config.label2id = {0: "_", 1: "NOUN"}, {"_": 0, "NOUN": 1}
    config = reloaded(model, tmp_path).config
    assert (config.id2label, config.label2id) == ({0: "_", 1: "NOUN"}, {"_": 0, "NOUN": 1})


def test_a_class_that_transformers_lacks_is_named(tmp_path):
    fp4.quantize_model(vit("ViTModel")).save_pretrained(tmp_path)
    export = Export(tmp_path)
    for names in (["MyViT"], ["pipeline"], ["LlamaForCausalLM"], None):
        export.config["architectures"] = names
        with pytest.raises(fp4.UnsupportedError, match=r"architectures, .* names no vit model"):
            on_cpu(export.save(tmp_path))


@pytest.mark.parametrize("names", [None, ["OwnForCausalLM"], ["MistralModel"], ["LlamaModel"]])
def test_a_language_model_under_a_wrong_name_opens_with_its_head(names, tmp_path):
    model = fp4.quantize_model(tiny_model("llama"))
    model.save_pretrained(tmp_path)
    export = Export(tmp_path)
    export.config["architectures"] = names
    assert torch.equal(logits(on_cpu(export.save(tmp_path))), logits(model))


@pytest.mark.parametrize("calibration", [None, [TOKENS]])
def test_conv1d_is_converted_and_saved_with_k_last(calibration, tmp_path):
    model = tiny_gpt2()
    wanted = logits(model)
    weight = model.transformer.h[0].attn.c_proj.weight.detach().clone()
    fp4.quantize_model(model, method="mse", calibration=calibration)
    assert list(model.nvfp4_skipped) == ["lm_head"] and len(nvfp4_layers(model)) == 4
    assert relative_error(model.transformer.h[0].attn.c_proj.weight.dequantize(), weight.T) < 0.1
    assert relative_error(logits(model), wanted) < 0.2
    model.save_pretrained(tmp_path)
    assert Export(tmp_path).tensors["transformer.h.0.attn.c_attn.weight"].shape == (96, 16)


def test_a_conv1d_whose_weight_is_read_is_left_alone():
    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = transformers.Conv1D(16, 32)

        def forward(self, x):
            return self.proj(x) + x @ self.proj.weight

    skipped = fp4.quantize_model(Reader()).nvfp4_skipped
    assert skipped == {"proj": "its parent reads the weight itself"}
