"""peft and `Trainer` work on NVFP4 models as they are, or say what they cannot do."""

import copy

import peft
import pytest
import torch
import transformers
from packaging.version import Version

import hybrid_fp4 as fp4
from hybrid_fp4.hf import private
from tests.support.adapters import TARGETS, dequantized, trained
from tests.support.checkpoints import (
    ATTENTION,
    DATA,
    MLP,
    TOKENS,
    logits,
    nvfp4_layers,
    on_cpu,
    quiet,
    tiny_model,
    with_nvfp4_head,
)
from tests.support.helpers import relative_error, run_python
from tests.support.layers import HIDDEN, random_mlp

pytestmark = quiet


def all_linear(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", **options)


def llama(device="cpu"):
    return fp4.quantize_model(tiny_model("llama").to(device))


def moe():
    return fp4.quantize_model(tiny_model("qwen2_moe", **MOE_SIZES))


MOE_SIZES = {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}


def adapter_gradients(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: own.grad for name, own in model.named_parameters() if own.requires_grad}


@pytest.mark.parametrize(
    "config",
    [all_linear(), peft.LoraConfig(r=4), peft.IA3Config(), peft.AdaLoraConfig(total_step=9)],
    ids=["all-linear", "default", "ia3", "adalora"],
)
def test_adapters_get_the_gradients_of_the_dequantized_model(config, device):
    model = llama(device)
    wanted = adapter_gradients(trained(dequantized(model), config))
    actual = adapter_gradients(trained(model, config))
    assert actual.keys() == wanted.keys()
    assert all(relative_error(actual[name], wanted[name]) < 0.02 for name in wanted)
    assert {type(layer) for layer in nvfp4_layers(model).values()} == {fp4.nn.Linear}


def test_under_autocast_lora_takes_its_input_uncast_and_gives_the_same_bits(device):
    model, seen, found = trained(llama(device).bfloat16(), all_linear()), [], []
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.Linear)]
    layers[0].lora_A.default.register_forward_pre_hook(lambda _, x: seen.append(x[0].dtype))
    for _ in range(2):
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(TOKENS.to(device), labels=TOKENS.to(device)).loss
        found.append((loss, *torch.autograd.grad(loss, list(layers[-1].lora_A.parameters()))))
        for layer in layers:
            vars(layer).pop("_cast_input_dtype", None)
    assert seen == [torch.bfloat16, torch.float32]
    assert all(map(torch.equal, *found))


def test_a_model_with_no_parameters_takes_an_adapter_and_compiles_whole():
    mlp = torch.nn.Sequential(random_mlp("16bit", "cpu"))
    model, x = trained(mlp, all_linear()), torch.randn(3, HIDDEN).bfloat16().requires_grad_()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        results = compiled(x), model(x)
    actual, wanted = (torch.autograd.grad(y.sum(), x)[0] for y in results)
    assert relative_error(*results) < 0.02 and relative_error(actual, wanted) < 0.02


def test_a_saved_adapter_loads_by_both_routes(tmp_path):
    model = trained(on_cpu(DATA / "modelopt"), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    base = on_cpu(DATA / "modelopt")
    assert relative_error(logits(base), logits(model)) > 0.02
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))
    base = on_cpu(DATA / "modelopt")
    base.load_adapter(tmp_path)
    assert relative_error(logits(base), logits(model)) < 0.02


@pytest.mark.filterwarnings("ignore:.all-linear. leaves")
def test_trainer_on_a_prepared_model(tmp_path):
    model, calls = peft.prepare_model_for_kbit_training(on_cpu(DATA / "modelopt")), []
    assert model.dtype is not torch.float32
    model.get_submodule(ATTENTION).register_forward_pre_hook(lambda *_: calls.append(None))
    model = peft.get_peft_model(model, all_linear(task_type="CAUSAL_LM"))
    before = model(TOKENS, labels=TOKENS).loss
    options = {"max_steps": 3, "learning_rate": 1e-2, "save_steps": 3, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    samples = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    # With checkpointing, each step runs a layer twice.
    assert len(calls) == 1 + 2 * 3
    saved = peft.PeftModel.from_pretrained(on_cpu(DATA / "modelopt"), tmp_path / "checkpoint-3")
    assert saved(TOKENS, labels=TOKENS).loss < before - 0.05


@pytest.mark.full_only
def test_from_pretrained_in_a_process_that_has_used_nothing_else(tmp_path):
    model = trained(on_cpu(DATA / "modelopt"), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    script = f"""
import sys, hybrid_fp4, transformers
assert "peft" not in sys.modules
hybrid_fp4.register_with_transformers()
model = transformers.AutoModelForCausalLM.from_pretrained({str(DATA / "modelopt")!r})
import peft
model = peft.PeftModel.from_pretrained(model, {str(tmp_path)!r}).merge_and_unload()
print(type(model.model.layers[0].self_attn.q_proj).__module__)"""
    assert run_python("-c", script) == "torch.nn.modules.linear\n"


def test_transformers_does_not_initialize_the_layers_as_it_would_torchs():
    model = llama()
    before = logits(model)
    for layer in nvfp4_layers(model).values():
        assert isinstance(layer, torch.nn.Linear)
        layer.reset_parameters()
    model.init_weights()
    assert torch.equal(logits(model), before)


def test_layers_that_were_built_by_hand():
    model = torch.nn.Sequential(random_mlp("fp4", "cpu"), torch.nn.LayerNorm(HIDDEN)).bfloat16()
    model, x = trained(model, all_linear()), torch.randn(5, HIDDEN).bfloat16()
    model(x).square()[:, 0].sum().backward()
    assert sum(own.grad is not None and bool(own.grad.any()) for own in model.parameters()) == 6
    assert model.merge_and_unload()(x).dtype is torch.bfloat16


def test_all_linear_on_an_moe_model_trains_around_the_experts(tmp_path):
    with pytest.warns(UserWarning, match="leaves the NVFP4 experts"):
        model = trained(moe(), all_linear())
    found = adapter_gradients(model)
    assert all(own.any() for own in found.values())
    assert sum(".shared_expert." in name for name in found) == 12
    model.save_pretrained(tmp_path)
    assert torch.equal(
        logits(peft.PeftModel.from_pretrained(moe(), tmp_path)), logits(model.eval())
    )


def test_experts_that_are_excluded_are_not_refused():
    config = peft.LoraConfig(target_modules=["up_proj"], exclude_modules=r".*\.mlp\.experts.*")
    assert len(adapter_gradients(trained(moe(), config))) == 4


@pytest.mark.filterwarnings("ignore:.all-linear. leaves")
def test_all_linear_loads_again_where_dense_layers_have_the_names_of_experts(tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 32, "num_dense_layers": 1}
    layers = {"num_hidden_layers": 5, "layer_types": ["full_attention"] * 5}
    base = fp4.quantize_model(tiny_model("lfm2_moe", **sizes, **layers))
    model = trained(copy.deepcopy(base), all_linear())
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.parametrize(
    "config",
    [
        all_linear(task_type="SEQ_CLS"),
        peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2),
    ],
    ids=["lora", "prompt"],
)
def test_the_nvfp4_head_of_a_classifier_trains_in_floats(config, tmp_path):
    settings = tiny_model("llama", pad_token_id=0).config
    base = fp4.quantize_model(transformers.LlamaForSequenceClassification(settings).float())
    model = trained(copy.deepcopy(base), config)
    model(TOKENS, labels=torch.tensor([0, 1])).loss.backward()
    assert model.get_base_model().score.modules_to_save.default.weight.grad.any()
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_a_module_to_save_starts_from_the_nvfp4_values_and_stays_after_a_merge(tmp_path):
    config, base = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]), llama()
    assert relative_error(logits(peft.get_peft_model(llama(), config)), logits(base)) < 0.005
    model = trained(llama(), config)
    model.save_pretrained(tmp_path)
    if Version(transformers.__version__) >= Version("5.27"):
        base.load_adapter(tmp_path)
    else:  # In 5.17, `load_adapter` leaves such a module unloaded, in a float model too.
        base = peft.PeftModel.from_pretrained(base, tmp_path)
    merged = model.merge_and_unload()
    assert f"{MLP}.up_proj" in merged.nvfp4_skipped
    assert relative_error(logits(merged), logits(base)) < 0.01


def test_the_total_of_parameters_counts_nvfp4_weights():
    models = (peft.get_peft_model(own, all_linear()) for own in (llama(), tiny_model("llama")))
    assert len({model.get_nb_trainable_parameters() for model in models}) == 1


def test_an_adapter_that_brings_a_float_weight_for_an_nvfp4_head(tmp_path):
    model = trained(tiny_model("llama"), peft.LoraConfig(target_modules=["lm_head"]))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(RuntimeError, match="NVFP4 layer lm_head cannot load a weight in floats"):
        peft.PeftModel.from_pretrained(with_nvfp4_head(), tmp_path)
    with pytest.raises(RuntimeError, match="NVFP4 layer lm_head cannot load a weight in floats"):
        with_nvfp4_head().load_adapter(tmp_path)


@pytest.mark.parametrize("target", ["lm_head", "q_proj"])
def test_an_adapter_that_brings_an_nvfp4_head_loads_by_both_routes(target, tmp_path):
    model = trained(with_nvfp4_head(), peft.LoraConfig(target_modules=[target]))
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    first, second = with_nvfp4_head(), with_nvfp4_head()
    for base in (first, second):
        base.lm_head.codes.zero_()
        base.lm_head.global_scale.mul_(3)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(first, tmp_path)), logits(model))
    outcome = second.load_adapter(tmp_path)
    assert not outcome.missing_keys and not outcome.unexpected_keys
    assert relative_error(logits(second), logits(model)) < 0.005


REFUSED = {
    "dora": (llama, {"use_dora": True, **TARGETS}),
    "pissa": (llama, {"init_lora_weights": "pissa", **TARGETS}),
    "a weight": (llama, {"target_parameters": ["o_proj.weight"], **TARGETS}),
    "fused experts": (moe, {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj"]}),
    "experts by name": (moe, {"target_modules": ["q_proj", "down_proj"]}),
    "one expert": (moe, {"target_modules": r".*(q_proj|experts\.3\.up_proj)"}),
    "Mixtral's old names": (
        lambda: fp4.quantize_model(tiny_model("mixtral", num_local_experts=2)),
        {"target_modules": ["q_proj", "block_sparse_moe.experts.0.w1"]},
    ),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_done_is_refused_and_changes_nothing(case):
    build, options = REFUSED[case]
    model = build()

    def description():
        kinds = [(name, type(module)) for name, module in model.named_modules()]
        return kinds, [own.requires_grad for own in model.parameters()], private.has_adapter(model)

    before = description()
    for add in (lambda config: peft.get_peft_model(model, config), model.add_adapter):
        with pytest.raises(fp4.UnsupportedError, match="NVFP4"):
            add(peft.LoraConfig(**options))
        assert description() == before


def test_a_method_that_reads_the_weight_only_when_it_runs_is_refused_at_once():
    with pytest.raises(fp4.UnsupportedError, match="NVFP4"):
        peft.get_peft_model(llama(), peft.HRAConfig(**TARGETS))


def test_a_refusal_by_peft_itself_leaves_no_mark_of_an_adapter():
    model = llama()
    with pytest.raises(ValueError, match="NVFP4"):
        model.add_adapter(peft.GloraConfig(**TARGETS))
    assert not private.has_adapter(model)


def test_a_refused_second_adapter_leaves_the_first():
    model = trained(llama(), all_linear())
    before = logits(model)
    with pytest.raises(fp4.UnsupportedError, match="DoRA"):
        model.add_adapter("other", all_linear(use_dora=True))
    assert list(model.peft_config) == ["default"] and torch.equal(logits(model), before)
    model.add_adapter("other", all_linear())
    model.set_adapter("other")
    assert relative_error(logits(model), logits(llama())) < 0.005


def test_biases_that_train_under_an_adapter_still_do_after_the_conversion():
    model = peft.get_peft_model(tiny_model("llama", attention_bias=True), all_linear(bias="all"))
    wanted = adapter_gradients(model).keys()
    assert any(name.endswith("base_layer.bias") for name in wanted)
    assert adapter_gradients(fp4.quantize_model(model)).keys() == wanted
