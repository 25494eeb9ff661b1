"""ModelOpt's NVFP4 export of GPT-OSS, which vLLM's own code cannot load."""

import pytest
import torch
from vllm.config import WeightTransferConfig

import hybrid_fp4 as fp4
from tests.in_vllm import lora_stand_ins
from tests.in_vllm.engines import assert_matches, generate, reload, running
from tests.in_vllm.layers import HIDDEN, build_experts, config_of, on_rank
from tests.support.checkpoints import DATA, Export
from tests.support.helpers import relative_error
from tests.support.layers import random_routing


def with_large_biases(folder):
    export = Export(DATA / "families/gpt-oss")
    # Every token picks all experts, so that no near tie in a router matters.
    export.config["num_experts_per_tok"] = export.config["num_local_experts"]
    for key, tensor in sorted(export.tensors.items()):
        if key.endswith("proj_bias"):
            export.tensors[key] = torch.randn_like(tensor) / 4
    return export.save(folder)


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("mode", ["16bit", "fp4"])
def test_two_ranks_experts_add_up(process_group, tmp_path, expert_parallel, mode):
    folder, x = with_large_biases(tmp_path), torch.randn(7, HIDDEN).bfloat16()
    whole = fp4.load_model(folder, activations=mode).model.layers[0].mlp.experts
    index, weights = random_routing(len(x), "cpu", whole.num_experts)
    total = 0
    for rank in range(2):
        with on_rank(rank, 2, expert_parallel, activations=mode):
            layer = loaded_experts(Export(folder).tensors)
        total += layer.forward_modular(x, weights, index.int()).double()
    assert relative_error(total, whole(x, index, weights)) < 0.01


def loaded_experts(tensors):
    config = config_of("families/gpt-oss")
    config.is_for_gpt_oss = True
    layer = build_experts(config, 64, has_bias=True, activation="swigluoai").routed_experts
    for key, tensor in config.get_checkpoint_weight_mapper().apply(tensors.items()):
        if key.startswith("model.layers.0.mlp.experts."):
            parameter = getattr(layer, key.rpartition(".")[2])
            parameter.weight_loader(parameter, tensor)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def test_stacks_in_another_layout_are_refused(process_group):
    tensors = Export(DATA / "families/gpt-oss").tensors
    transposed = {key: tensor.mT if tensor.ndim == 3 else tensor for key, tensor in tensors.items()}
    with on_rank(), pytest.raises(ValueError, match="not how ModelOpt stores the experts"):
        loaded_experts(transposed)


def test_lora_with_weight_transfer_is_refused(load_in_vllm):
    transfer = WeightTransferConfig(backend="ipc")
    with pytest.raises(fp4.UnsupportedError, match="or transferred with --enable-lora"):
        load_in_vllm(DATA / "families/gpt-oss", enable_lora=True, weight_transfer_config=transfer)


@pytest.mark.full_only
@pytest.mark.parametrize("is_saved_by_us", [False, True])
def test_an_engine(tmp_path, is_saved_by_us):
    folder = with_large_biases(tmp_path / "export")
    model, control = fp4.load_model(folder), fp4.load_model(folder)
    control.model.layers[1].mlp.experts.activation = "silu"
    if is_saved_by_us:
        model.save_pretrained(folder := tmp_path / "saved")
    with running(folder) as engine:
        answers = generate(engine)
    assert_matches(answers, model, control, 0.005)


@pytest.mark.full_only
def test_an_engine_with_lora_refuses_a_reload_and_goes_on(monkeypatch, tmp_path):
    lora_stand_ins.install(monkeypatch)
    old, new = DATA / "families/gpt-oss", with_large_biases(tmp_path)
    options = {"enable_lora": True, "max_lora_rank": 8, "max_num_batched_tokens": 64}
    with running(old, dtype="float16", **options) as engine:
        with pytest.raises(fp4.UnsupportedError, match="cannot be reloaded"):
            reload(engine, new)
        answers = generate(engine)
    model, control = (fp4.load_model(folder, dtype=torch.float16) for folder in (old, new))
    assert_matches(answers, model, control, 0.005)
