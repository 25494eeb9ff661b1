"""Tiny models of families that have no export here, quantized by the test as the published are."""

import re

import pytest
import torch
import transformers

import hybrid_fp4 as fp4
from tests.support.checkpoints import Export, logits, reloaded
from tests.support.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:hybrid_fp4 dequantized")

TEXT = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
# Every token picks both experts, so that no near tie in a router matters.
ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = ROUTED | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 32}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 2}
VISION |= {"num_attention_heads": 2}

# The config, then which layers are NVFP4, and which of the others FP8.
LAYOUTS = {
    "deepseek_v4": (
        TEXT | ROUTED | {"num_key_value_heads": 1, "o_groups": 2, "o_lora_rank": 16}
        | {"q_lora_rank": 32, "index_n_heads": 2, "swiglu_limit": 1.0},
        r"\.experts\.",
        r"(\.attn\.w(q_a|q_b|kv|o_a|o_b)|\.shared_experts\.w\d)\.",
    ),
    "glm_moe_dsa": (TEXT | LATENT | {"index_n_heads": 2}, r"_proj|\.wk\.|\.wq_b\.", None),
    "minimax_m3_vl": (
        {
            "text_config": TEXT | {"num_local_experts": 2, "num_experts_per_tok": 2}
            | {"dense_intermediate_size": 32, "shared_intermediate_size": 32, "swiglu_limit": 1.0},
            "vision_config": VISION,
            "projector_hidden_size": 32,
        },
        r"\.experts\.",
        r"language_model.*_proj",
    ),
    "kimi_k25": (
        {"text_config": TEXT | LATENT, "vision_config": VISION, "projection_hidden_size": 32},
        r"language_model.*\.mlp\..*_proj",
        None,
    ),
    "gemma4": (
        {
            "text_config": TEXT | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
            | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
        },
        r"\.experts\.",
        None,
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:quantize_model left alone")
def test_a_head_whose_weight_alone_is_renamed_on_saving(tmp_path):
    """transformers saves DeepSeek V4's `lm_head.weight` as `head.weight`, by that whole name."""
    config = transformers.AutoConfig.for_model("deepseek_v4", **LAYOUTS["deepseek_v4"][0])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    loaded = reloaded(fp4.quantize_model(model, ignore=[]), tmp_path / "first")
    assert torch.equal(logits(reloaded(loaded, tmp_path / "second")), logits(model))
    assert "head.weight_scale_2" in Export(tmp_path / "second").tensors


def with_experts_one_by_one(tensors):
    """transformers saves Gemma 4's as stacks, and ModelOpt does not."""
    for key in [
        key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        owner, _, own = key.replace(".experts.", ".moe.experts.").rpartition(".")
        names = ["down_proj"] if own == "down_proj" else ["gate_proj", "up_proj"]
        for index, matrix in enumerate(tensors[key]):
            for name, view in zip(names, matrix.chunk(len(names)), strict=True):
                yield f"{owner}.{index}.{name}.weight", view


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_layout_gives_the_logits_of_its_dequantized_weights(kind, tmp_path):
    sizes, nvfp4, fp8 = LAYOUTS[kind]
    config = transformers.AutoConfig.for_model(kind, **sizes)
    auto = (
        transformers.AutoModelForImageTextToText
        if "text_config" in sizes
        else transformers.AutoModelForCausalLM
    )
    # transformers 5.17 runs DeepSeek V4 only in fp32, where our layers round inputs to bf16.
    dtype, tolerance = (torch.float32, 0.02) if kind == "deepseek_v4" else (torch.float16, 0.01)
    torch.manual_seed(0)
    auto.from_config(config, dtype=dtype).save_pretrained(tmp_path / "plain")
    plain, export = Export(tmp_path / "plain"), Export(tmp_path / "plain")
    export.config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    export.tensors = {k: v for k, v in export.tensors.items() if not k.endswith("_proj")}
    for key, weight in [*plain.tensors.items(), *with_experts_one_by_one(plain.tensors)]:
        if weight.ndim != 2 or not key.endswith(".weight"):
            continue
        if re.search(nvfp4, key):
            layer = fp4.nn.Linear(fp4.quantize(weight))
            export.tensors |= layer.state_dict(prefix=key.removesuffix("weight"))
            weight.copy_(layer.weight.dequantize())
        elif fp8 and re.search(fp8, key):
            export.tensors[key] = (weight * 256).to(torch.float8_e4m3fn)
            export.tensors[f"{key}_scale_inv"] = torch.full((len(weight), 1), 127 - 8).byte()
            weight.copy_(export.tensors[key].float() / 256)
    wanted = logits(auto.from_pretrained(plain.save(tmp_path / "plain"), dtype=dtype))

    model = fp4.load_model(export.save(tmp_path / "export"), device="cpu", dtype=dtype)
    assert any(isinstance(module, fp4.nn.Experts) for module in model.modules())
    assert any("FP8" in why for why in model.nvfp4_skipped.values()) == bool(fp8)
    assert relative_error(logits(model), wanted) < tolerance
    again = reloaded(model, tmp_path / "saved", dtype=dtype)
    assert torch.equal(logits(again), logits(model))
