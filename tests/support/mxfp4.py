"""Tiny checkpoints in the published MXFP4 layouts, and a decoder that shares no library code."""

import torch

from tests.support.checkpoints import DATA, Export, tiny_model
from tests.support.helpers import CODE_VALUES

GPT_OSS_SETTINGS = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
_NUMBERS = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
COMPRESSED_SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": _NUMBERS,
            "input_activations": _NUMBERS | {"dynamic": True},
        }
    },
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}


def random_mxfp4(*shape, low=119, high=123):
    """Returns codes [..., K/2] and exponents [..., K/32], from `low` to `high`."""
    *outer, k = shape
    codes = torch.randint(256, (*outer, k // 2), dtype=torch.uint8)
    return codes, torch.randint(low, high + 1, (*outer, k // 32), dtype=torch.uint8)


def decoded(codes, exponents):
    nibbles = torch.stack((codes & 15, codes >> 4), -1).flatten(-2).long()
    scales = (2 ** (exponents.double() - 127)).repeat_interleave(32, -1)
    return torch.tensor(CODE_VALUES).double()[nibbles] * scales


def gpt_oss_export(folder, wide_rows=False, **sizes):
    """With `wide_rows`, every third row is so small that it needs its own global scale."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4} | sizes
    model = tiny_model("gpt_oss", **sizes).bfloat16()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    export = Export(folder)
    export.config["quantization_config"] = dict(GPT_OSS_SETTINGS)
    for key in [key for key in export.tensors if key.endswith("_proj")]:
        codes, exponents = random_mxfp4(*export.tensors.pop(key).mT.shape)
        exponents[:, ::3] -= 30 * wide_rows
        export.tensors[f"{key}_blocks"] = codes.unflatten(-1, (-1, 16))
        export.tensors[f"{key}_scales"] = exponents
    return export


def compressed_export():
    """Returns a Qwen3-MoE as compressed-tensors stores it, and the same with decoded weights."""
    export, plain = Export(DATA / "bf16"), Export(DATA / "bf16")
    export.config["quantization_config"] = COMPRESSED_SETTINGS
    for key in [key for key in plain.tensors if key.endswith("_proj.weight")]:
        codes, exponents = random_mxfp4(*export.tensors.pop(key).shape)
        export.tensors |= {f"{key}_packed": codes, f"{key}_scale": exponents}
        plain.tensors[key] = decoded(codes, exponents).bfloat16()
    return export, plain
