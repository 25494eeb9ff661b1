"""What `hybrid-fp4 quantize` writes, against `quantize_model` on the whole model."""

import json
import re
import shutil

import pytest
import torch
import transformers
from tokenizers import processors

import hybrid_fp4 as fp4
from hybrid_fp4.cli import machine
from hybrid_fp4.stream import lazy_model, quantize_checkpoint, text
from tests.support.checkpoints import (
    ATTENTION,
    MLP,
    Export,
    assert_same_logits,
    nvfp4_layers,
    on_cpu,
    quiet,
    tiny_model,
    tiny_t5,
    tiny_tokenizer,
)
from tests.support.helpers import bits, relative_error
from tests.support.quantizing import (
    BATCH,
    EXPERTS,
    contents,
    quantized,
    saved_source,
    w4a4_flags,
)

pytestmark = quiet


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(machine, "default_device", lambda: torch.device("cpu"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return saved_source(tmp_path_factory.mktemp("llama") / "source")


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    for key, tensor in first.items():
        # `from_pretrained` widens GPT-OSS's norms, and the command leaves them as they are stored.
        assert bits(tensor.to(second[key].dtype)).equal(bits(second[key])), key


def assert_same_export(out, model, folder):
    model.save_pretrained(folder)
    ours, wanted = Export(out), Export(folder)
    assert_same_tensors(ours.tensors, wanted.tensors)
    settings = [export.config["quantization_config"] for export in (ours, wanted)]
    assert sorted(settings[0].pop("ignore")) == sorted(settings[1].pop("ignore"))
    assert settings[0] == settings[1]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {"method": "mse"}),
        (["--method", "amax"], {}),
        (["--activations", "fp4"], {"method": "mse", "activations": "fp4"}),
        (["--calibration", "text.txt"], {"method": "mse", "calibration": [BATCH]}),
        (
            ["--method", "amax", "--activations", "fp4", "--calibration", "text.txt"],
            {"activations": "fp4", "calibration": [BATCH]},
        ),
    ],
)
def test_each_recipe(source, tmp_path, monkeypatch, capsys, flags, options):
    monkeypatch.chdir(source.parent)
    out = quantized("source", tmp_path / "out", *flags)
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    assert_same_export(out, fp4.quantize_model(model, **options), tmp_path / "wanted")
    has_input_scales = "fp4" in flags and "--calibration" in flags
    assert ("Calibrate on more text" in capsys.readouterr().out) == has_input_scales


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text", "gemma2", "mamba"])
def test_each_way_to_store_a_model(tmp_path, kind):
    source = saved_source(tmp_path / "source", kind, **EXPERTS)
    out = quantized(source, tmp_path / "out", *w4a4_flags(source))
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    fp4.quantize_model(model, method="mse", activations="fp4", calibration=[BATCH])
    assert_same_export(out, model, tmp_path / "wanted")
    assert_same_logits(on_cpu(out, activations="fp4"), model)
    # vLLM takes any layer for unquantized whose name holds an entry of the list.
    export = Export(out)
    scales = [key for key in export.tensors if key.endswith("weight_scale_2")]
    ignored = export.config["quantization_config"]["ignore"]
    assert not [key for key in scales for entry in ignored if entry in key]


def test_a_tower_stays_in_floats_and_transposed_experts_are_read(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    words = tiny_model("qwen3_moe", moe_intermediate_size=16).config.to_dict()
    del words["dtype"], words["model_type"]
    config = transformers.Qwen3VLMoeConfig(
        text_config=words, vision_config=sizes | {"depth": 1, "deepstack_visual_indexes": []}
    )
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    source = saved_source(tmp_path / "source")
    model.save_pretrained(source)
    export = Export(source)
    for key, tensor in model.state_dict().items():
        if ".experts." in key:
            export.tensors[key] = tensor.mT.contiguous()
    out = quantized(export.save(source), tmp_path / "out", *w4a4_flags(source))
    options = {"method": "mse", "activations": "fp4", "calibration": [BATCH]}
    fp4.quantize_model(model, ignore=["visual", "lm_head"], **options)
    assert_same_logits(on_cpu(out, activations="fp4"), model)


@pytest.mark.parametrize("kind", ["t5", "bert", "gpt2"])
def test_other_classes_of_model(tmp_path, kind):
    source, inputs = saved_source(tmp_path / "source", "gpt2"), {"input_ids": BATCH}
    if kind == "t5":
        model, inputs["decoder_input_ids"] = tiny_t5(), BATCH
    elif kind == "bert":
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.BertConfig(vocab_size=128, hidden_size=32, **sizes)
        model = transformers.BertModel(config, add_pooling_layer=False).eval()
    else:
        model = tiny_model(kind)
    model.save_pretrained(source)
    out = quantized(source, tmp_path / "out", *w4a4_flags(source))
    fp4.quantize_model(model, method="mse", activations="fp4", calibration=[inputs])
    assert nvfp4_layers(model)
    assert torch.equal(on_cpu(out, activations="fp4")(**inputs)[0], model(**inputs)[0])


def test_names_follow_the_source_and_floats_keep_their_bits(source, tmp_path):
    export = Export(source)
    export.tensors = {key.removeprefix("model."): value for key, value in export.tensors.items()}
    export.tensors["norm.weight"] = torch.rand(64)
    export.config["transformers.js_config"] = {"dtype": "q4"}
    out = quantized(export.save(tmp_path / "source"), tmp_path / "out")
    ours = Export(out)
    assert {re.sub("_scale.*", "", key) for key in ours.tensors} == export.tensors.keys()
    assert torch.equal(ours.tensors["norm.weight"], export.tensors["norm.weight"])
    assert ours.config == export.config | {
        "quantization_config": ours.config["quantization_config"]
    }
    assert len(nvfp4_layers(on_cpu(out))) == 14


def test_a_tied_embedding_that_is_stored_as_the_head(tmp_path):
    source = saved_source(tmp_path / "source", tie_word_embeddings=True)
    wanted = Export(quantized(source, tmp_path / "wanted", *w4a4_flags(source))).tensors
    export = Export(source)
    for tensors in (export.tensors, wanted):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    out = quantized(export.save(source), tmp_path / "out", *w4a4_flags(source))
    assert_same_tensors(Export(out).tensors, wanted)


def test_unknown_tensors_are_carried_over(source, tmp_path, capsys):
    export = Export(source)
    names = "mtp.fc", "model.layers.2.eh_proj", "value_head"
    unknown = {f"{name}.weight": torch.randn(16, 64) for name in names}
    export.tensors |= unknown
    out = quantized(export.save(tmp_path / "source"), tmp_path / "out")
    assert "Carried over" in capsys.readouterr().out
    ignored = Export(out).config["quantization_config"]["ignore"]
    assert {*names, "mtp*", "model.layers.2*"} <= set(ignored)
    on_cpu(out).save_pretrained(tmp_path / "again")
    for folder in (out, tmp_path / "again"):
        assert_same_tensors({key: Export(folder).tensors[key] for key in unknown}, unknown)
    assert_same_logits(on_cpu(out), on_cpu(tmp_path / "again"))


def test_an_fp8_source_counts_as_its_values(source, tmp_path):
    fp8, floats = Export(source), Export(source)
    fp8.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    for key in [key for key in floats.tensors if "_proj" in key]:
        scale = torch.rand([side // 32 for side in floats.tensors[key].shape]) + 0.5
        fp8.tensors[key] = floats.tensors[key].to(torch.float8_e4m3fn)
        fp8.tensors[f"{key}_scale_inv"] = scale
        floats.tensors[key] = (fp8.tensors[key].float() * scale.kron(torch.ones(32, 32))).half()
    ours, wanted = (
        quantized(export.save(tmp_path / name), tmp_path / f"{name}-out", "--ignore", "o_proj")
        for name, export in (("fp8", fp8), ("floats", floats))
    )
    assert contents(ours) == contents(wanted)


def test_the_tokenizer_and_the_like_are_copied_and_other_weights_are_not(source, tmp_path):
    source = shutil.copytree(source, tmp_path / "source")
    wanted = {"LICENSE", "preprocessor_config.json", "additional_chat_templates/tools.jinja"}
    unwanted = {"pytorch_model.bin", "pytorch_model.bin.index.json", "onnx/config.json"}
    for name in wanted | unwanted:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("{}")
    before = contents(source)
    after = contents(out := quantized(source, tmp_path / "new/out"))
    assert after.keys() == before.keys() - unwanted | {"hf_quant_config.json"}
    changed = {name for name in after if after[name] != before.get(name)}
    assert changed == {"config.json", "hf_quant_config.json", "model.safetensors"}
    assert contents(source) == before
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode


def test_shards_in_and_out(source, tmp_path, monkeypatch):
    wanted = on_cpu(quantized(source, tmp_path / "wanted"))
    tiny_model("llama").save_pretrained(tmp_path / "source", max_shard_size="20KB")
    monkeypatch.setattr(quantize_checkpoint, "_SMALLEST_SHARD", 1)
    out = quantized(tmp_path / "source", tmp_path / "out")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 1
    assert_same_logits(on_cpu(out), wanted)


def test_ignoring_a_part_keeps_all_that_engines_join_with_it(source, tmp_path):
    out = quantized(source, tmp_path / "out", "--ignore", "layers.0.*.k_proj", "--ignore", MLP)
    kept = [f"{ATTENTION}.{part}_proj" for part in "qkv"]
    kept += [f"{MLP}.{part}_proj" for part in ("gate", "up", "down")]
    assert on_cpu(out).nvfp4_skipped.keys() == {*kept, "lm_head"}


def test_the_summary_has_the_sizes_and_the_worst_layer_first(source, tmp_path, capsys):
    export, name = Export(source), f"{MLP}.down_proj"
    # A block's small values round to zero beside its large one.
    export.tensors[f"{name}.weight"].fill_(0.02)[:, ::16] = 0.6
    out = quantized(export.save(tmp_path / "source"), tmp_path / "out")
    summary = capsys.readouterr().out
    weight = on_cpu(out).get_submodule(name).weight.dequantize()
    error = relative_error(weight, export.tensors[f"{name}.weight"])
    assert re.search(r"names:\n +(\S+) +(\S+)", summary).groups() == (f"{error:.1%}", name)
    sizes = [(tmp_path / own / "model.safetensors").stat().st_size for own in ("source", "out")]
    assert f"{sizes[0] / 1e3:.0f} kB before, {sizes[1] / 1e3:.1f} kB after" in summary


def test_only_one_decoder_layer_is_loaded_at_a_time(tmp_path, monkeypatch):
    source, seen = saved_source(tmp_path / "source", num_hidden_layers=3), []
    load = lazy_model.LazyModel._load

    def watched(lazy, names):
        load(lazy, names)
        loaded = [name for name, value in lazy.model.named_parameters() if not value.is_meta]
        assert "lm_head.weight" not in loaded
        seen.append(frozenset(re.findall(r"layers\.(\d)", " ".join(loaded))))

    monkeypatch.setattr(lazy_model.LazyModel, "_load", watched)
    quantized(source, tmp_path / "out", *w4a4_flags(source))
    assert set(seen) == set(map(frozenset, ["", "0", "1", "2"]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_as_windows_saves_it(tmp_path, encoding):
    sample = "The caf\u00e9 is \u201cclosed\u201d today, and opens again on Monday.\n" * 20
    (tmp_path / "text").write_text(sample, encoding, newline="\r\n")
    assert text.read_text(tmp_path / "text") == sample


def test_windows_come_from_all_over_the_text_and_begin_as_the_tokenizer_does(tmp_path):
    tokenizer = tiny_tokenizer()
    begin = processors.TemplateProcessing(single="w127 $A", special_tokens=[("w127", 127)])
    tokenizer.backend_tokenizer.post_processor = begin
    tokenizer.save_pretrained(tmp_path)
    sample = "".join(f"w{part}  " * 4096 for part in (1, 2, 3, 4))
    windows = text.windows_of(sample, tmp_path, tiny_model("llama").config, 2100)
    assert windows == [[127] + [part] * 511 for part in (1, 2, 3, 4)]


@pytest.mark.gpu
def test_a_gpu_gives_nearly_the_same_model(tmp_path, monkeypatch):
    source = saved_source(tmp_path / "source", "mixtral", **EXPERTS)
    flags = "--method", "amax", *w4a4_flags(source)
    wanted = Export(quantized(source, tmp_path / "cpu", *flags)).tensors
    monkeypatch.undo()
    for key, tensor in Export(quantized(source, tmp_path / "gpu", *flags)).tensors.items():
        if key.endswith("input_scale"):
            torch.testing.assert_close(tensor, wanted[key], rtol=0.05, atol=0)
        else:
            assert bits(tensor).equal(bits(wanted[key])), key
