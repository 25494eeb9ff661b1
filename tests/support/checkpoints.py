"""Editable copies of the exports, and their models with decoded weights."""

import json

import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import hybrid_fp4 as fp4
from tests.support.helpers import CODE_VALUES, ROOT

DATA = ROOT / "tests" / "data"
FAMILIES = DATA / "families"
TOKENS = torch.arange(24).view(2, 12) * 5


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
