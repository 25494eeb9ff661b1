"""What `quantize_model` spares, what it joins, what a second call does, and padded calibration."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import hybrid_fp4 as fp4
from hybrid_fp4.convert.calibration import measure_importance
from tests.support.checkpoints import TOKENS, Export, logits, reloaded, tiny_model
from tests.support.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:quantize_model left alone")


def nvfp4_layers(model):
    kinds = fp4.nn.Linear, fp4.nn.Experts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def tiny_whisper():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 12, "vocab_size": 128}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.WhisperConfig(decoder_start_token_id=0, **sizes, **tokens)
    return transformers.WhisperForConditionalGeneration(config).eval()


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


TARGETS = {"target_modules": ["q_proj", "up_proj", "down_proj"]}
ADAPTERS = {
    "lora": peft.LoraConfig(r=16, modules_to_save=["o_proj"], **TARGETS),
    "dora": peft.LoraConfig(r=16, use_dora=True, **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(r=16, **TARGETS),
    "oft": peft.OFTConfig(oft_block_size=16, r=0, **TARGETS),
    "hra": peft.HRAConfig(**TARGETS),
    "vera": peft.VeraConfig(r=16, **TARGETS),
    "p-tuning": peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32
    ),
}


def adapted(method):
    model = peft.get_peft_model(tiny_model("llama").float(), copy.deepcopy(ADAPTERS[method]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval()


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_stays_in_floats_and_still_acts(method, tmp_path):
    model, wanted = adapted(method), adapted(method)
    fp4.quantize_model(model)
    layers = nvfp4_layers(model)
    assert any(name.endswith("k_proj") for name in layers)
    if method in ("lora", "dora"):
        assert any(name.endswith("q_proj.base_layer") for name in layers) == (method == "lora")
    for name, layer in layers.items():
        wanted.get_submodule(name).weight.data = layer.weight.dequantize()
    assert relative_error(logits(model), logits(wanted)) < 0.02
    model.save_pretrained(tmp_path / "after")
    adapted(method).save_pretrained(tmp_path / "before")
    files = (tmp_path / name / "adapter_model.safetensors" for name in ("before", "after"))
    assert next(files).read_bytes() == next(files).read_bytes()


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_merging_an_adapter_into_nvfp4_is_refused_and_changes_nothing(method):
    model = fp4.quantize_model(adapted(method))
    before = logits(model)
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(fp4.UnsupportedError, match="before quantize_model"):
            merge()
    assert torch.equal(logits(model), before)


def test_the_layer_under_an_adapter_is_known_by_its_own_name(tmp_path):
    ignore = ["lm_head", r"re:.*\.down_proj"]
    model = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(r=16, **TARGETS))
    body = fp4.quantize_model(model, ignore=ignore).unload()
    plain = fp4.quantize_model(tiny_model("llama"), ignore=ignore)
    assert torch.equal(logits(reloaded(body, tmp_path)), logits(plain))


@pytest.mark.filterwarnings("error")
def test_an_adapter_that_transformers_added_is_saved_alone(tmp_path):
    model = tiny_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2)
    model.add_adapter(peft.LoraConfig(r=16, target_modules=["q_proj"], init_lora_weights=False))
    wanted = {key: value.clone() for key, value in model.get_adapter_state_dict().items()}
    fp4.quantize_model(model, ignore=["lm_head", "router"]).save_pretrained(tmp_path)
    saved = peft.load_peft_weights(tmp_path, device="cpu")
    assert len(saved) == len(wanted)
    assert all(saved[f"base_model.model.{key}"].equal(value) for key, value in wanted.items())


def t5_logits(model):
    return model(TOKENS, decoder_input_ids=TOKENS).logits.detach()


@pytest.fixture
def t5_folder(tmp_path):
    """Its feed-forward layers give values beyond fp16."""
    model = tiny_t5()
    for name, parameter in model.named_parameters():
        if name.endswith("wo.weight"):
            parameter.data *= 2**17
    model.save_pretrained(tmp_path / "t5")
    return tmp_path / "t5"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_layer_that_the_model_keeps_in_fp32_is_spared(t5_folder, dtype):
    model = transformers.T5ForConditionalGeneration.from_pretrained(t5_folder, dtype=dtype)
    wanted, skipped = copy.deepcopy(model), fp4.quantize_model(model).nvfp4_skipped
    assert skipped["decoder.block.0.layer.2.DenseReluDense.wo"] == "the model keeps it in fp32"
    for name, layer in nvfp4_layers(model).items():
        wanted.get_submodule(name).weight.data = layer.weight.dequantize(dtype)
    assert relative_error(t5_logits(model), t5_logits(wanted)) < 0.02


def test_a_checkpoint_that_quantized_such_a_layer_does_not_overflow(t5_folder, tmp_path):
    t5 = transformers.T5ForConditionalGeneration
    model = fp4.quantize_model(t5.from_pretrained(t5_folder))
    for name in (name for name in model.nvfp4_skipped if name.endswith(".wo")):
        model.set_submodule(name, fp4.nn.Linear(fp4.quantize(model.get_submodule(name).weight)))
    model.save_pretrained(tmp_path)
    fp4.register_with_transformers()
    loaded = t5.from_pretrained(tmp_path, dtype=torch.float16)
    assert relative_error(t5_logits(loaded), t5_logits(model)) < 0.02


def test_the_fp32_list_of_any_class_is_heeded():
    class Diffusion(nn.ModuleDict):
        _keep_in_fp32_modules = ("time_embedder",)

    parts = {"time_embedder": nn.Sequential(nn.Linear(16, 16)), "time": nn.Linear(16, 16)}
    model = fp4.quantize_model(nn.Sequential(Diffusion(parts)))
    assert list(model.nvfp4_skipped) == ["0.time_embedder.0"]


@pytest.mark.filterwarnings("error:quantize_model found no layer")
@pytest.mark.parametrize("options", [{}, {"ignore": ["lm_head", "fc1"]}])
def test_a_head_of_another_name_stays_tied(options):
    model = fp4.quantize_model(tiny_whisper(), **options)
    assert model.proj_out.weight is model.get_input_embeddings().weight
    assert model.config.tie_word_embeddings


def test_any_layer_that_is_tied_to_an_embedding_is_spared():
    model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 16), nn.Linear(16, 8))
    model[2].weight = model[0].weight
    assert list(fp4.quantize_model(model).nvfp4_skipped) == ["2"]


@pytest.mark.parametrize("make", [tiny_whisper, tiny_t5])
def test_a_head_that_was_asked_for_is_converted_and_not_tied_again(make):
    model = fp4.quantize_model(make(), ignore=[])
    model.tie_weights()
    assert isinstance(model.get_output_embeddings().weight, fp4.NVFP4Tensor)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_second_call_changes_the_options_that_it_names(kind, tmp_path):
    def converted(**options):
        return fp4.quantize_model(tiny_model(kind, num_local_experts=2), **options)

    model = fp4.quantize_model(converted(ignore=["o_proj", "lm_head"]), activations="fp4")
    assert model.nvfp4_activations == "fp4"
    assert torch.equal(logits(model), logits(converted(activations="fp4")))
    assert torch.equal(logits(reloaded(model, tmp_path, activations="fp4")), logits(model))
    for allowed in (True, False):
        fp4.quantize_model(fp4.quantize_model(model, allow_fp8=allowed))
        assert {layer.allow_fp8 for layer in nvfp4_layers(model).values()} == {allowed}
    assert model.nvfp4_activations == "fp4"
    fp4.quantize_model(model, activations="16bit")
    assert torch.equal(logits(model), logits(converted()))
    model.save_pretrained(tmp_path)
    assert "dynamic_input_scales" not in Export(tmp_path).config["quantization_config"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "mse"}, "NVFP4 already"),
        ({"method": "mse", "calibration": [TOKENS]}, "NVFP4 already"),
        ({"ignore": ["lm_head", "up_proj"]}, "both gate_proj and up_proj"),
    ],
)
def test_a_second_call_refuses_what_it_cannot_change(options, words):
    model = fp4.quantize_model(tiny_model("llama"))
    with pytest.raises(ValueError, match=words):
        fp4.quantize_model(model, activations="fp4", **options)
    assert {layer.activations for layer in nvfp4_layers(model).values()} == {"16bit"}


def test_a_model_with_no_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="no layer to convert"):
        fp4.quantize_model(nn.Sequential(nn.ReLU()))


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
    return measure_importance(model, layers, calibration)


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
