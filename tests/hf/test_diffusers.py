"""Tiny diffusers transformers are converted, saved, opened again and run in their pipelines."""

import json

import peft
import pytest
import safetensors.torch
import torch

import hybrid_fp4 as fp4
from tests.support.checkpoints import nvfp4_layers, on_cpu, quiet
from tests.support.helpers import ROOT, relative_error, run_python

diffusers = pytest.importorskip("diffusers")
pytestmark = quiet

WEIGHTS = "diffusion_pytorch_model.safetensors"
PROMPT = torch.linspace(-2, 2, 4 * 32).sin().view(1, 4, 32)


def flux():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "axes_dims_rope": [4, 4, 8]}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 16}
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes).eval()


def wan():
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "text_dim": 32, "freq_dim": 32}
    sizes |= {"in_channels": 4, "out_channels": 4, "ffn_dim": 48, "rope_max_seq_len": 32}
    return diffusers.WanTransformer3DModel(num_layers=1, **sizes).eval()


def pipeline_of(transformer):
    torch.manual_seed(0)
    parts = {"transformer": transformer, "scheduler": diffusers.FlowMatchEulerDiscreteScheduler()}
    parts |= {"text_encoder": None, "tokenizer": None}
    if isinstance(transformer, diffusers.WanTransformer3DModel):
        sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
        vae = diffusers.AutoencoderKLWan(latents_mean=[0] * 4, latents_std=[1] * 4, **sizes)
        return diffusers.WanPipeline(vae=vae, **parts)
    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=1, shift_factor=0.0)
    parts |= {"text_encoder_2": None, "tokenizer_2": None}
    return diffusers.FluxPipeline(vae=vae.to(transformer.dtype), **parts)


def picture(transformer):
    pipeline, prompt = pipeline_of(transformer), PROMPT.to(transformer.dtype)
    options = {"num_inference_steps": 2, "height": 16, "width": 16, "guidance_scale": 1.0}
    if isinstance(pipeline, diffusers.WanPipeline):
        options["num_frames"] = 1
    else:
        options["pooled_prompt_embeds"] = prompt[:, 0]
    generator = torch.Generator().manual_seed(0)
    result = pipeline(prompt_embeds=prompt, generator=generator, output_type="pt", **options)
    return result[0].float() - 0.5


models = pytest.mark.parametrize("build", [flux, wan])


@models
def test_a_transformer_is_converted_saved_and_opened(build, tmp_path):
    build().save_pretrained(tmp_path / "floats")
    model = type(build()).from_pretrained(tmp_path / "floats", torch_dtype=torch.bfloat16)
    in_floats = picture(model)
    wanted = picture(fp4.quantize_model(model))
    assert 0 < relative_error(wanted, in_floats) < 0.1
    assert not [name for name in model.nvfp4_skipped if "attn" in name]

    pipeline_of(model).save_pretrained(tmp_path / "pipeline", max_shard_size="20KB")
    assert "quantization_config" not in model.config
    with pytest.raises(ValueError, match=r"pipeline.*subfolder='transformer'"):
        on_cpu(tmp_path / "pipeline")
    loaded = on_cpu(tmp_path / "pipeline", subfolder="transformer")
    assert type(loaded) is type(model) and nvfp4_layers(loaded).keys() == nvfp4_layers(model).keys()
    assert torch.equal(picture(loaded), wanted)
    pipeline = pipeline_of(loaded)
    given = {name: part for name, part in pipeline.components.items() if name != "vae"}
    assert type(pipeline).from_pretrained(tmp_path / "pipeline", **given).transformer is loaded

    loaded.save_pretrained(tmp_path / "again")
    cast = on_cpu(tmp_path / "again", dtype=torch.float16)
    assert cast.dtype is torch.float16 and relative_error(picture(cast), wanted) < 0.05
    loaded.dequantize().save_pretrained(tmp_path / "again")
    plain = type(model).from_pretrained(tmp_path / "again", torch_dtype=torch.bfloat16)
    assert relative_error(picture(plain), wanted) < 0.05


@models
@pytest.mark.parametrize("fuses_first", [False, True])
def test_fused_projections(build, fuses_first, tmp_path):
    wanted, model = picture(fp4.quantize_model(build())), build()
    if fuses_first:
        model.fuse_qkv_projections()
    fp4.quantize_model(model).fuse_qkv_projections()
    assert any(name.endswith("to_qkv") for name in nvfp4_layers(model))
    assert all(layer.global_scale.ndim == 0 for layer in nvfp4_layers(model).values())
    assert relative_error(picture(model), wanted) < 1e-3
    model.save_pretrained(tmp_path)
    loaded = on_cpu(tmp_path)
    assert torch.equal(picture(loaded), picture(model))
    loaded.unfuse_qkv_projections()
    assert torch.equal(picture(loaded), wanted)


def test_fusing_would_leave_an_adapter_out():
    model = flux()
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"]))
    with pytest.raises(fp4.UnsupportedError, match="to_q is an NVFP4 layer under an adapter"):
        fp4.quantize_model(model).fuse_qkv_projections()


def test_a_converted_part_is_saved_with_its_mode(tmp_path):
    model = flux()
    fp4.quantize_model(model.transformer_blocks, activations="fp4")
    model.save_pretrained(tmp_path)
    assert torch.equal(picture(on_cpu(tmp_path, activations="fp4")), picture(model))
    assert on_cpu(tmp_path).nvfp4_activations == "16bit"


def test_refusals(tmp_path):
    model = fp4.quantize_model(flux())
    with pytest.raises(ValueError, match="only as safetensors"):
        model.save_pretrained(tmp_path, safe_serialization=False)
    assert not list(tmp_path.iterdir())
    model.save_pretrained(tmp_path)
    with pytest.raises(fp4.UnsupportedError, match="on one device"):
        fp4.load_model(tmp_path, device_map="auto")
    with pytest.raises(TypeError, match="dtype must be"):
        on_cpu(tmp_path, dtype="int8")
    tensors = safetensors.torch.load((tmp_path / WEIGHTS).read_bytes())
    for kind, words, edited in [
        (
            ValueError,
            "lacks proj_out.bias",
            {k: v for k, v in tensors.items() if k != "proj_out.bias"},
        ),
        (ValueError, r"proj_out.bias must be \[16\]", tensors | {"proj_out.bias": torch.ones(3)}),
        (
            fp4.UnsupportedError,
            "cannot apply",
            tensors | {"proj_out.pre_quant_scale": torch.ones(3)},
        ),
    ]:
        safetensors.torch.save_file(edited, tmp_path / WEIGHTS)
        with pytest.raises(kind, match=words):
            on_cpu(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"_class_name": "FluxPipeline"}))
    with pytest.raises(fp4.UnsupportedError, match="'FluxPipeline', is no model of diffusers"):
        on_cpu(tmp_path)


def test_an_unpickled_model_saves_its_config_and_diffusers_is_optional(tmp_path):
    torch.save(fp4.quantize_model(flux()), tmp_path / "model.pt")
    script = """
import sys, torch, hybrid_fp4
hybrid_fp4.quantize_model(torch.nn.Sequential(torch.nn.Linear(16, 16)))
assert not {"diffusers", "transformers", "accelerate"} & set(sys.modules)
model = torch.load("model.pt", weights_only=False)
model.fuse_qkv_projections()
model.save_pretrained("saved")
"""
    run_python("-c", script, cwd=tmp_path, PYTHONPATH=ROOT)
    assert "transformer_blocks.0.attn.to_qkv" in nvfp4_layers(on_cpu(tmp_path / "saved"))
