"""An engine with an adapter on attention, on a dense MLP and on experts."""

import json

import pytest
import safetensors.torch
import torch
from vllm.lora.request import LoRARequest

import hybrid_fp4 as fp4
from tests.in_vllm import lora_stand_ins
from tests.in_vllm.engines import (
    IS_0_35,
    assert_matches,
    generate,
    reload,
    retrained,
    running,
    uneven_export,
)

pytestmark = pytest.mark.full_only
RANK, TARGETS = 8, ["o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(export, folder):
    """Returns what the adapter adds to each weight."""
    tensors, changes = {}, {}
    for key, codes in export.tensors.items():
        layer = key.removesuffix(".weight")
        if layer.endswith(tuple(TARGETS)):
            a = torch.randn(RANK, 2 * codes.shape[1]).half() / 8
            b = torch.randn(len(codes), RANK).half() / 8
            tensors[f"base_model.model.{layer}.lora_A.weight"] = a
            tensors[f"base_model.model.{layer}.lora_B.weight"] = b
            changes[layer] = b.float() @ a.float()
    folder.mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return changes


@torch.no_grad()
def merged(folder, changes):
    model = fp4.dequantize_model(fp4.load_model(folder, dtype=torch.float32))
    for layer, change in changes.items():
        owner, is_expert, rest = layer.partition(".experts.")
        if not is_expert:
            model.get_submodule(layer).weight += change
            continue
        experts, (index, name) = model.get_submodule(owner).experts, rest.split(".")
        gate, up = experts.gate_up_proj[int(index)].chunk(2)
        matrices = {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj[int(index)]}
        matrices[name] += change
    return model


def test_requests_with_the_adapter_and_without_after_a_reload(monkeypatch, tmp_path):
    lora_stand_ins.install(monkeypatch)
    export, _ = uneven_export("modelopt")
    folder, changes = export.save(tmp_path / "model"), save_adapter(export, tmp_path / "adapter")
    options = {"enable_lora": True, "max_lora_rank": RANK, "max_num_batched_tokens": 64}
    other = retrained(export).save(tmp_path / "other")
    with running(folder if IS_0_35 else other, dtype="float16", **options) as engine:
        if IS_0_35:
            with pytest.raises(fp4.UnsupportedError, match=r"before vLLM 0\.36"):
                reload(engine, other)
        else:
            reload(engine, folder)
        adapted = generate(engine, lora_request=LoRARequest("a", 1, str(tmp_path / "adapter")))
        plain = generate(engine)
    dense_changes = {layer: change for layer, change in changes.items() if "experts" not in layer}
    assert_matches(adapted, merged(folder, changes), merged(folder, dense_changes), 0.002)
    assert_matches(plain, merged(folder, {}), merged(folder, changes), 0.002)
