"""vLLM's loaders cast a tensor and cut it to fit. Each must load as stored, or be refused."""

import gc
import weakref

import pytest
import torch
from vllm.model_executor.layers import linear

from tests.in_vllm.layers import EXPERTS, HIDDEN, build_experts, config_of, expert_tensors, on_rank
from tests.support import served
from tests.support.checkpoints import DATA, Export
from tests.support.mxfp4 import compressed_export, gpt_oss_export

LAYERS = [
    "self_attn.k_proj",
    "self_attn.o_proj",
    "mlp.experts.1.up_proj",
    "mlp.experts.1.down_proj",
]


def export_of(kind, folder):
    if kind == "mxfp4":
        return compressed_export()[0]
    return gpt_oss_export(folder) if kind == "gpt-oss in mxfp4" else Export(DATA / kind)


def assert_holds(model, wanted):
    found = model.state_dict()
    assert found.keys() == wanted.keys()
    assert [name for name in wanted if not torch.equal(found[name], wanted[name])] == []


def is_codes(key, tensor):
    return tensor.dtype == torch.uint8 and "scale" not in key


def is_block_scales(key, tensor):
    return tensor.element_size() == 1 and "scale" in key


@pytest.mark.parametrize(
    ("kind", "is_changed", "change"),
    [
        ("modelopt", is_block_scales, lambda t: t.view(torch.uint8)),
        ("compressed-tensors", is_block_scales, lambda t: t.view(torch.uint8)),
        ("families/gpt-oss", is_block_scales, lambda t: t.view(torch.uint8)),
        ("modelopt", is_block_scales, lambda t: t.float()),
        ("mxfp4", is_block_scales, lambda t: t.view(torch.float8_e8m0fnu)),
        ("mxfp4", is_block_scales, lambda t: t.view(torch.int8)),
        ("mxfp4", is_codes, lambda t: t.view(torch.int8)),
    ],
)
def test_the_same_weights_in_another_type(load_in_vllm, tmp_path, kind, is_changed, change):
    export = export_of(kind, tmp_path)
    wanted = load_in_vllm(export.save(tmp_path / "clean")).state_dict()
    changed = {key: change(t) for key, t in export.tensors.items() if is_changed(key, t)}
    export.tensors |= changed
    assert changed
    assert_holds(load_in_vllm(export.save(tmp_path / "changed")), wanted)


def test_gpt_oss_with_a_tensor_for_each_expert(load_in_vllm, tmp_path):
    export = gpt_oss_export(tmp_path)
    wanted = load_in_vllm(export.save(tmp_path / "stacks")).state_dict()
    for key in [key for key in export.tensors if ".experts." in key]:
        for expert, tensor in enumerate(export.tensors.pop(key)):
            export.tensors[key.replace(".experts.", f".experts.{expert}.")] = tensor.clone()
    assert_holds(load_in_vllm(export.save(tmp_path / "single")), wanted)


SPOILED = {
    "unquantized": ("weight", lambda t: torch.randn(len(t), 2 * t.shape[1]), "cannot load"),
    "codes as numbers": ("weight", lambda t: t.bfloat16(), "must be torch.uint8"),
    "a byte for each code": ("weight", lambda t: t.repeat(1, 2), "cannot load"),
    "too few columns": ("weight", lambda t: t[:, :8].clone(), "cannot load|or a part of it"),
    "too few rows": ("weight", lambda t: t[:16].clone(), "cannot load|or a part of it"),
    "too many rows": ("weight", lambda t: t.repeat(2, 1), "cannot load"),
    "no codes": ("weight", None, "lacks weight of"),
    "unrounded scales": ("weight_scale", lambda t: t.float() * 1.03, "not those of"),
    "too many scales": ("weight_scale", lambda t: torch.cat([t, t], 1), "cannot load"),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("fault", SPOILED)
def test_a_tensor_that_is_not_the_layers_is_refused(load_in_vllm, tmp_path, layer, fault):
    (part, spoil, message), export = SPOILED[fault], Export(DATA / "modelopt")
    stored = export.tensors.pop(key := f"model.layers.1.{layer}.{part}")
    if spoil:
        export.tensors[key] = spoil(stored)
    with pytest.raises(ValueError, match=message) as refusal:
        load_in_vllm(export.save(tmp_path))
    assert f"{part} of model.layers.1." in str(refusal.value)


@pytest.mark.parametrize("kind", ["gpt-oss in mxfp4", "families/gpt-oss"])
@pytest.mark.parametrize("bias", ["gate_up_proj_bias", "down_proj_bias"])
def test_a_missing_bias_of_experts_is_not_taken_for_zeros(load_in_vllm, tmp_path, kind, bias):
    export = export_of(kind, tmp_path)
    del export.tensors[f"model.layers.1.mlp.experts.{bias}"]
    with pytest.raises(ValueError, match=r"lacks a bias of model\.layers\.1\."):
        load_in_vllm(export.save(tmp_path))


@pytest.mark.parametrize(
    ("kind", "key", "size", "message"),
    [
        ("families/gpt-oss", "num_key_value_heads", 1, "qkv_proj: .* only 32 rows"),
        ("gpt-oss in mxfp4", "intermediate_size", 64, "cannot load .* as weight of"),
    ],
)
def test_weights_are_not_cut_to_a_smaller_config(load_in_vllm, tmp_path, kind, key, size, message):
    export = export_of(kind, tmp_path)
    export.config[key] = size
    with pytest.raises(ValueError, match=message):
        load_in_vllm(export.save(tmp_path / "smaller"))


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(("name", "kept"), [("up", (..., slice(16))), ("down", slice(32))])
def test_a_rank_with_padding_does_not_pad_the_hidden_size(name, kept):
    with on_rank(1, 2, activations="16bit"):
        layer = build_experts(config_of("modelopt"), 48).routed_experts
    stacks = served.random_stacks(EXPERTS, HIDDEN, 48)
    tensors = expert_tensors(stacks, layer.quant_config.nvfp4_scheme)
    tensors[f"0.{name}_proj.weight"] = tensors[f"0.{name}_proj.weight"][kept]
    with pytest.raises(ValueError, match=r"as weight of mlp\.experts: its dimension"):
        list(layer.load_weights(tensors.items()))


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(("rank", "ranks"), [(0, 1), (0, 4), (3, 4)])
@pytest.mark.parametrize("part", ["weight", "weight_scale"])
@pytest.mark.parametrize(
    ("kind", "sizes", "shard", "rows"),
    [
        (linear.ColumnParallelLinear, [128], None, 128),
        (linear.MergedColumnParallelLinear, [[128, 64, 192]], 1, 64),
        (linear.MergedColumnParallelLinear, [[128, 64, 192]], (0, 1), 192),
        (linear.MergedColumnParallelLinear, [[128, 64, 192]], None, 384),
        (linear.QKVParallelLinear, [16, 8, 2], "q", 128),
        (linear.QKVParallelLinear, [16, 8, 2], "v", 32),
        (linear.QKVParallelLinear, [16, 8, 2], None, 192),
    ],
)
def test_rows_that_no_rank_reads_are_refused(kind, sizes, shard, rows, part, rank, ranks):
    with on_rank(rank, ranks):
        layer = kind(HIDDEN, *sizes, bias=False, quant_config=config_of("modelopt"), prefix="up")
    parameter, shards = getattr(layer, part), [shard] * (shard is not None)
    stored = torch.ones(rows + 1, parameter.shape[1]).to(parameter.dtype)
    parameter.weight_loader(parameter, stored[:rows], *shards)
    with pytest.raises(ValueError, match=f"as {part} of up: .* only {rows} rows"):
        parameter.weight_loader(parameter, stored, *shards)


@pytest.mark.usefixtures("process_group")
def test_one_row_is_not_broadcast_where_ranks_share_a_block():
    with on_rank(1, 2):
        layer = linear.RowParallelLinear(48, HIDDEN, bias=False, quant_config=config_of("modelopt"))
    with pytest.raises(ValueError, match=f"must have {HIDDEN} rows"):
        layer.weight.weight_loader(layer.weight, torch.ones(1, 24, dtype=torch.uint8))


@pytest.mark.parametrize("kind", ["modelopt", "families/gpt-oss"])
def test_the_loaders_do_not_keep_a_model_alive(load_in_vllm, kind):
    model = load_in_vllm(DATA / kind)
    layers = [weakref.ref(layer) for layer in model.modules() if hasattr(layer, "nvfp4")]
    del model
    gc.collect()
    assert layers and not any(layer() for layer in layers)
