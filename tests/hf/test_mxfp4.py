"""MXFP4 checkpoints in their published layouts, against transformers' own decoding."""

import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import hybrid_fp4 as fp4
from tests.support.checkpoints import Export, logits, nvfp4_layers, on_cpu, quiet, reloaded
from tests.support.helpers import relative_error
from tests.support.mxfp4 import compressed_export, decoded, gpt_oss_export, random_mxfp4

pytestmark = quiet

GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


def decoded_by_transformers(folder):
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize("wide_rows", [False, True])
def test_gpt_oss(wide_rows, device, tmp_path):
    export = gpt_oss_export(tmp_path, wide_rows)
    model = fp4.load_model(export.save(tmp_path), device=device)
    experts = model.model.layers[0].mlp.experts
    stored = (export.tensors[f"{GATE_UP}_{part}"] for part in ("blocks", "scales"))
    wanted = convert_moe_packed_tensors(*stored, dtype=torch.float32).mT
    assert torch.equal(experts.gate_proj.weight.dequantize().cpu(), wanted[:, 0::2])
    assert torch.equal(experts.up_proj.weight.dequantize().cpu(), wanted[:, 1::2])
    assert model.nvfp4_activations == "16bit"
    assert relative_error(logits(model), logits(decoded_by_transformers(tmp_path))) < 0.03
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))


def test_compressed_tensors(tmp_path):
    export, plain = compressed_export()
    model = on_cpu(export.save(tmp_path / "export"), dtype=torch.float16)
    auto = transformers.AutoModelForCausalLM
    wanted = auto.from_pretrained(plain.save(tmp_path / "plain"), dtype=torch.float16)
    assert list(model.nvfp4_skipped) == ["lm_head"]
    assert relative_error(logits(model), logits(wanted)) < 4e-3
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))


def test_deepseek_v4(tmp_path):
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "o_groups": 2}
    sizes |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    sizes |= {"num_attention_heads": 2, "o_lora_rank": 16, "q_lora_rank": 32, "index_n_heads": 2}
    config = transformers.AutoConfig.for_model("deepseek_v4", initializer_range=0.1, **sizes)
    auto = transformers.AutoModelForCausalLM
    auto.from_config(config, dtype=torch.float32).save_pretrained(tmp_path)
    export, plain = Export(tmp_path), Export(tmp_path)
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    export.config |= {"expert_dtype": "fp4", "quantization_config": settings}
    for key, weight in plain.tensors.items():
        if ".experts." in key:
            codes, exponents = random_mxfp4(*weight.shape)
            export.tensors[key] = codes.view(torch.int8)
            weight.copy_(decoded(codes, exponents))
        elif ".shared_experts." in key:
            exponents = torch.full((1, 1), 127 - 8, dtype=torch.uint8)
            export.tensors[key] = (weight * 256).to(torch.float8_e4m3fn)
            weight.copy_(export.tensors[key].float() / 256)
        else:
            continue
        export.tensors[key.replace(".weight", ".scale")] = exponents.view(torch.float8_e8m0fnu)
    model = on_cpu(export.save(tmp_path / "export"))
    assert len(nvfp4_layers(model)) == 2
    assert relative_error(logits(model), logits(auto.from_pretrained(plain.save(tmp_path)))) < 0.02
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))
    export.config["expert_dtype"] = "fp8"
    with pytest.raises(fp4.UnsupportedError, match="quant_method is 'fp8'"):
        on_cpu(export.save(tmp_path / "export"))


@pytest.mark.parametrize(
    ("part", "edit", "words"),
    [
        ("scales", None, "lacks .*gate_up_proj_scales"),
        ("blocks", None, "lacks .*gate_up_proj"),
        ("scales", torch.zeros_like, "_scales in .* only zeros"),
        ("blocks", torch.zeros_like, "_blocks in .* only zeros"),
        ("scales", lambda scales: scales.index_fill(1, torch.tensor(5), 255), "holds a NaN"),
        ("scales", torch.Tensor.float, "must be uint8 or e8m0"),
        ("blocks", torch.Tensor.float, "must be uint8"),
        ("blocks", lambda blocks: blocks[:3], r"must be \[4, 192, 2, 16\], got \[3,"),
    ],
)
def test_damage_is_named(part, edit, words, tmp_path):
    export = gpt_oss_export(tmp_path)
    tensor = export.tensors.pop(f"{GATE_UP}_{part}")
    if edit:
        export.tensors[f"{GATE_UP}_{part}"] = edit(tensor)
    with pytest.raises(ValueError, match=words):
        on_cpu(export.save(tmp_path))


def test_w4a4_is_refused_and_from_pretrained_is_left_alone(tmp_path):
    folder = gpt_oss_export(tmp_path).save(tmp_path)
    with pytest.raises(fp4.UnsupportedError, match="weight-only"):
        on_cpu(folder, activations="fp4")
    fp4.register_with_transformers()
    assert not nvfp4_layers(decoded_by_transformers(folder))
