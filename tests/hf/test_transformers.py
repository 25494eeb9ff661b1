"""transformers' own loader, accelerate's placement and lm-eval, with our layers."""

import inspect
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.quantizers import AutoQuantizationConfig

import hybrid_fp4 as fp4
from tests.support.checkpoints import (
    DATA,
    FAMILIES,
    TOKENS,
    Export,
    logits,
    on_cpu,
    quiet,
    tiny_model,
    tiny_tokenizer,
)
from tests.support.helpers import relative_error, run_python

pytestmark = quiet


@pytest.fixture(autouse=True)
def registered():
    fp4.register_with_transformers()


def test_only_registering_changes_transformers():
    script = f"""
import sys
import hybrid_fp4 as fp4
assert "transformers" not in sys.modules
sys.modules["accelerate"] = None
model = fp4.load_model({str(DATA / "compressed-tensors")!r}, device_map="cpu")
from transformers import PreTrainedConfig
from transformers.quantizers import AutoQuantizationConfig
methods = PreTrainedConfig.get_config_dict, AutoQuantizationConfig.from_dict
print(*(method.__code__.co_filename for method in methods), sep="\\n")
# lm-eval does this with any model that it is given.
AutoQuantizationConfig.from_dict(model.config.quantization_config)
"""
    files = [
        inspect.getfile(transformers.PreTrainedConfig),
        inspect.getfile(AutoQuantizationConfig),
    ]
    assert run_python("-c", script).splitlines() == files


@pytest.mark.parametrize(
    "folder",
    [DATA / "modelopt", DATA / "compressed-tensors", *sorted(FAMILIES.iterdir())],
    ids=lambda folder: folder.name,
)
def test_from_pretrained_gives_what_load_model_does(folder, tmp_path):
    wanted = on_cpu(folder)
    model, report = type(wanted).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(logits(model), logits(wanted))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(wanted).from_pretrained(tmp_path)), logits(wanted))


@pytest.mark.parametrize("family", ["qwen3.6-mixed", "llama4"])
def test_a_text_only_class_leaves_the_tower_out(family):
    model = AutoModelForCausalLM.from_pretrained(FAMILIES / family)
    assert not model.config.sub_configs
    assert torch.equal(logits(model), logits(on_cpu(FAMILIES / family)))


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8", "fmt": "e4m3"}])
def test_settings_that_only_hf_quant_config_has(settings, tmp_path):
    export = Export(DATA / "modelopt")
    export.config["quantization_config"] = settings
    shutil.copy(DATA / "modelopt" / "hf_quant_config.json", export.save(tmp_path))
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(model), logits(on_cpu(DATA / "modelopt")))


def test_from_pretrained_makes_up_no_weight(tmp_path):
    export = Export(DATA / "modelopt")
    del export.tensors["model.norm.weight"]
    with pytest.raises(ValueError, match=r"lacks model\.norm\.weight"):
        AutoModelForCausalLM.from_pretrained(export.save(tmp_path))


def test_other_checkpoints_stay_with_transformers():
    assert not hasattr(AutoModelForCausalLM.from_pretrained(DATA / "bf16"), "nvfp4_skipped")
    config = AutoQuantizationConfig.from_dict({"quant_method": "fp8"})
    assert type(config) is transformers.FineGrainedFP8Config


def test_options_reach_the_model():
    fp4.register_with_transformers(activations="fp4", allow_fp8=True)
    options = {"dtype": torch.float16, "attn_implementation": "eager"}
    for model in (
        AutoModelForCausalLM.from_pretrained(FAMILIES / "nemotron-relu2", **options),
        on_cpu(FAMILIES / "nemotron-relu2", activations="fp4", allow_fp8=True, **options),
    ):
        assert (model.nvfp4_activations, model.config._attn_implementation) == ("fp4", "eager")
        assert model.model.embeddings.weight.dtype is torch.float16
        assert model.model.layers[1].mixer.experts.allow_fp8
    with pytest.raises(ValueError, match="device_map"):
        on_cpu(DATA / "modelopt", device_map="auto")


@pytest.fixture
def with_tokenizer(tmp_path):
    folder = shutil.copytree(DATA / "modelopt", tmp_path / "copy")
    tiny_tokenizer().save_pretrained(folder)
    return folder


def test_a_pipeline(with_tokenizer, device):
    pipeline = transformers.pipeline("text-generation", str(with_tokenizer), device=device)
    (answer,) = pipeline("w3 w4", max_new_tokens=3, do_sample=False, return_tensors=True)
    wanted = fp4.load_model(with_tokenizer, device=device, activations="16bit").generate(
        torch.tensor([[3, 4]], device=device), max_new_tokens=3, do_sample=False
    )
    assert answer["generated_token_ids"] == wanted[0].tolist()


def test_lm_eval_scores_a_path_and_an_object(with_tokenizer):
    hflm = pytest.importorskip("lm_eval.models.huggingface").HFLM
    from lm_eval.api.instance import Instance

    model = on_cpu(with_tokenizer)
    log_probabilities = model(torch.tensor([[3, 4, 5]])).logits.float().log_softmax(-1)
    wanted = log_probabilities[0, 1, 5] + log_probabilities[0, 2, 6]
    request = Instance("loglikelihood", {}, ("w3 w4", " w5 w6"), 0)
    for source in (str(with_tokenizer), model):
        scorer = hflm(source, device="cpu", softmax_dtype=torch.float32)
        assert scorer.model.nvfp4_activations == "16bit"
        ((score, _),) = scorer.loglikelihood([request])
        assert score == pytest.approx(wanted.item(), abs=1e-4)


def device_map(early, other):
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], early)
    return first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], other)


def test_a_device_map_spreads_our_layers(device, tmp_path):
    """Beside the CPU, the only other device is meta, which computes no values."""
    pytest.importorskip("accelerate")
    wanted = fp4.quantize_model(on_cpu(DATA / "modelopt"), ignore=[])
    wanted.save_pretrained(tmp_path)
    other = torch.device("meta" if device.type == "cpu" else "cpu")
    model = fp4.load_model(tmp_path, device_map=device_map(device, other), activations="16bit")
    dense, sparse = model.model.layers
    assert isinstance(dense.mlp, fp4.nn.GatedMLP)
    assert {tensor.device for tensor in dense.buffers()} == {device}
    assert {tensor.device for tensor in (*sparse.buffers(), *model.lm_head.buffers())} == {other}
    assert model.lm_head(torch.ones(1, 64, device=device)).device == other
    if other.type != "meta":
        assert relative_error(logits(model), logits(wanted)) < 0.02


def test_an_automatic_map_counts_four_bit_weights_and_offloading_is_refused(tmp_path):
    pytest.importorskip("accelerate")
    model = tiny_model("llama", num_hidden_layers=8)
    whole = model.get_memory_footprint()
    fp4.quantize_model(model).save_pretrained(tmp_path)
    loaded = fp4.load_model(tmp_path, device_map="auto", max_memory={"cpu": whole // 2})
    assert torch.equal(logits(loaded), logits(model))
    with pytest.raises(fp4.UnsupportedError, match="cannot offload"):
        fp4.load_model(tmp_path, device_map="auto", max_memory={"cpu": whole // 4})
    with pytest.raises(fp4.UnsupportedError, match=r"cannot offload.*lm_head"):
        fp4.load_model(tmp_path, device_map={"model": 0, "lm_head": "cpu"})


def test_a_model_that_accelerate_has_placed_converts(device):
    accelerate = pytest.importorskip("accelerate")
    placed = accelerate.dispatch_model(
        tiny_model("llama"), device_map(device, device), force_hooks=True
    )
    mlp = fp4.quantize_model(placed).model.layers[0].mlp
    assert list(placed.nvfp4_skipped) == ["lm_head"]
    assert isinstance(mlp, fp4.nn.GatedMLP)
    assert hasattr(mlp, "_hf_hook") and "forward" not in vars(mlp.gate_proj)
    assert torch.equal(logits(placed), logits(fp4.quantize_model(tiny_model("llama").to(device))))
    offloaded = accelerate.cpu_offload(tiny_model("llama"), device)
    assert "it is offloaded" in fp4.quantize_model(offloaded).nvfp4_skipped.values()


@pytest.mark.gpu
def test_generate_with_a_static_cache_gives_the_same_logits():
    model, prompt = fp4.load_model(DATA / "modelopt", device="cuda"), TOKENS.cuda()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    fast = model.generate(prompt, cache_implementation="static", **options)
    wanted = model(fast.sequences[:, :-1]).logits[:, -4:]
    errors = (torch.stack(fast.logits, 1) - wanted).norm(dim=-1) / wanted.float().norm(dim=-1)
    assert errors.median() < 0.03
