"""Editable copies of the exports, tiny models, and ways to compare their logits."""

import functools
import json

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import hybrid_fp4 as fp4
from tests.support.helpers import CODE_VALUES, ROOT

DATA = ROOT / "tests" / "data"
FAMILIES = DATA / "families"
TOKENS = torch.arange(24).view(2, 12) * 5
ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
EXPERT = "model.layers.1.mlp.experts.2"

tools = pytest.mark.parametrize("tool", ["modelopt", "compressed-tensors"])
quiet = pytest.mark.filterwarnings("ignore:(hybrid_fp4 dequantized|quantize_model left alone)")


class Export:
    def __init__(self, source):
        self.config = json.loads((source / "config.json").read_text())
        self.tensors = {}
        for path in source.glob("*.safetensors"):
            self.tensors |= safetensors.torch.load(path.read_bytes())

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        safetensors.torch.save_file(self.tensors, folder / "model.safetensors")
        return folder

    def decoded_model(self, folder):
        """Decoded here and loaded by transformers, so that it shares nothing with the library."""
        plain = {key: value for key, value in self.tensors.items() if "scale" not in key}
        for key in [key for key in self.tensors if key.endswith(".weight_scale")]:
            layer = key.removesuffix("_scale")
            if f"{layer}_packed" in plain:
                packed, gain = (
                    plain.pop(f"{layer}_packed"),
                    1 / self.tensors[f"{layer}_global_scale"],
                )
            else:
                packed, gain = plain[layer], self.tensors[f"{layer}_scale_2"]
            codes = torch.stack((packed & 15, packed >> 4), -1).flatten(1).long()
            scales = self.tensors[key].float().repeat_interleave(16, 1)
            plain[layer] = torch.tensor(CODE_VALUES)[codes] * scales * gain
        folder.mkdir()
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        (folder / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(plain, folder / "model.safetensors")
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.cpu()


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return fp4.load_model(folder, device=model.device, **{"activations": "16bit"} | options)


def tiny_tokenizer():
    """Its words are "w0" to "w127"."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        eos_token="w0",
        chat_template="{{ messages[0].content }}",
    )


def tiny_model(kind, **options):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "initializer_range": 0.1,
    }
    if kind == "qwen3_moe":  # By default it has 128 wide experts.
        sizes |= {"num_experts": 8, "moe_intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def on_cpu(folder, **options):
    return fp4.load_model(folder, device="cpu", **options)


def assert_same_logits(first, second):
    assert torch.equal(logits(first), logits(second))


def loaded_logits(export, folder):
    return logits(on_cpu(export.save(folder), activations="16bit"))


@functools.cache
def modelopt_logits():
    return logits(on_cpu(DATA / "modelopt"))


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.1}
    config = transformers.GPT2Config(vocab_size=128, bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).eval()


def tiny_whisper():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "num_mel_bins": 16, "max_source_positions": 12, "vocab_size": 128}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = transformers.WhisperConfig(decoder_start_token_id=0, **sizes, **tokens)
    return transformers.WhisperForConditionalGeneration(config).eval()


def nvfp4_layers(model):
    kinds = fp4.nn.Linear, fp4.nn.Experts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


class Mlp(torch.nn.Module):
    """A gated MLP or a look-alike, as `body` decides, beside an unused layer named `gate`."""

    def __init__(self, body):
        super().__init__()
        self.gate, self.gate_proj, self.up_proj, self.down_proj = (
            torch.nn.Linear(32, 32, bias=False) for _ in range(4)
        )
        self.body = body

    def forward(self, x):
        return self.down_proj(self.body(self.gate_proj(x), self.up_proj(x)))


def with_nvfp4_head(family="llama", **options):
    return fp4.quantize_model(tiny_model(family, **options), ignore=[])


def with_listed_dynamic_layers(kind):
    """The MLPs of layer 0 and the attention of layer 1 run W4A4 with dynamic scales."""
    model = tiny_model(kind, num_local_experts=2, num_experts_per_tok=1).bfloat16()
    in_16_bits = ["layers.0.self_attn", "layers.1.mlp", "lm_head"]
    return fp4.quantize_model(fp4.quantize_model(model, ignore=in_16_bits, activations="fp4"))
