"""New weights in a running engine, as reinforcement learning sends them."""

import collections
import copy
import os
import re
import urllib.error
from unittest import mock

import pytest
import torch
from vllm.model_executor import model_loader
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.model_loader.reload import finish_reload, meta, start_reload
from vllm.model_executor.model_loader.reload.layerwise import record_metadata_for_reloading

import hybrid_fp4 as fp4
from hybrid_fp4.vllm.building import Builder
from tests.in_vllm.engines import (
    IS_0_35,
    PROMPTS,
    assert_matches,
    generate,
    retrained,
    running,
    uneven_export,
)
from tests.in_vllm.layers import (
    EXPERTS,
    HIDDEN,
    build_experts,
    config_of,
    expert_tensors,
    fill,
    fill_experts,
    on_rank,
)
from tests.in_vllm.servers import serving
from tests.support import served
from tests.support.checkpoints import DATA, Export, tiny_model, tiny_tokenizer
from tests.support.helpers import relative_error
from tests.support.layers import assert_close, random_routing
from tests.support.mxfp4 import compressed_export, gpt_oss_export


def our_tensors(model):
    everything = [*model.named_buffers(remove_duplicate=False), *model.named_parameters()]
    return {name: tensor for name, tensor in everything if ".nvfp4." in name}


def send(model, tensors):
    start_reload(model)
    model.load_weights(tensors.items())
    finish_reload(model, None, torch.device("cpu"))


def source(kind, folder):
    if kind == "mxfp4":
        return gpt_oss_export(folder)
    if kind == "compressed mxfp4":
        return compressed_export()[0]
    if kind == "llama":
        model = tiny_model("llama", mlp_bias=True, attention_bias=True).bfloat16()
        fp4.quantize_model(model, ignore=[]).save_pretrained(folder)
        return Export(folder)
    return Export(DATA / kind)


@pytest.mark.parametrize(
    ("kind", "activations"),
    [
        ("compressed-tensors", "fp4"),
        ("families/gpt-oss", "fp4"),
        ("families/minimax", "16bit"),
        ("llama", "16bit"),
        ("mxfp4", "16bit"),
    ],
)
def test_a_reload_gives_what_a_new_load_does(load_in_vllm, tmp_path, kind, activations):
    old = source(kind, tmp_path)
    new = retrained(old)
    model = load_in_vllm(old.save(tmp_path), activations)
    before = {name: (t.data_ptr(), t.clone()) for name, t in our_tensors(model).items()}
    send(model, new.tensors)
    new_model = load_in_vllm(new.save(tmp_path), activations)
    for name, parameter in new_model.named_parameters():
        assert torch.equal(model.get_parameter(name), parameter), name
    found, wanted = our_tensors(model), our_tensors(new_model)
    assert found.keys() == wanted.keys() == before.keys()
    for name, (address, old_values) in before.items():
        assert found[name].data_ptr() == address and torch.equal(found[name], wanted[name]), name
        assert not name.endswith("codes") or not torch.equal(found[name], old_values)


def assert_refused_then_reloaded(model, bad, good, message):
    """Only one layer of `bad` is at fault."""
    before = {name: t.clone() for name, t in our_tensors(model).items() if name.endswith("codes")}

    def unchanged_layers():
        now = our_tensors(model)
        return {name.split(".nvfp4.")[0] for name in before if torch.equal(now[name], before[name])}

    with pytest.raises(ValueError, match=f"1 of the model's layers kept their old .*{message}"):
        send(model, bad)
    assert not any(parameter.is_meta for parameter in model.parameters())
    assert len(unchanged_layers()) == 1
    send(model, good)
    assert not unchanged_layers()


@pytest.mark.parametrize(
    ("kind", "activations", "left_out", "message"),
    [
        ("mxfp4", "16bit", "down_proj_(blocks|scales)", "lacks weight of"),
        ("mxfp4", "16bit", "down_proj_bias", "lacks a bias of"),
        ("families/gpt-oss", "16bit", "gate_up_proj_bias", "lacks a bias of"),
        ("compressed mxfp4", "16bit", r"experts\.2\..*scale", "weight_scale of .* is missing"),
        ("compressed mxfp4", "16bit", "k_proj", "lacks weight_packed of"),
        ("modelopt", "16bit", r"k_proj\.weight$", "lacks weight of"),
        ("modelopt", "16bit", r"2\.up_proj\.weight$", "lacks weight of"),
        ("modelopt", "fp4", r"k_proj\.input_scale", "lacks input_scale"),
        ("compressed-tensors", "fp4", r"2\.down_proj\.input", "lacks input_global_scale"),
    ],
)
def test_what_a_reload_leaves_out_is_not_taken_for_zeros(
    load_in_vllm, tmp_path, kind, activations, left_out, message
):
    old = source(kind, tmp_path)
    new, pattern = retrained(old).tensors, re.compile(rf"layers\.1\..*{left_out}")
    bad = {key: tensor for key, tensor in new.items() if not pattern.search(key)}
    assert_refused_then_reloaded(load_in_vllm(old.save(tmp_path), activations), bad, new, message)


@pytest.mark.parametrize(
    ("part", "shape", "message"),
    [("", [64], "not how ModelOpt stores"), ("_weight_scale_2", [3], "must be one number")],
)
def test_gpt_oss_outlives_a_tensor_of_another_shape(load_in_vllm, part, shape, message):
    folder, key = DATA / "families/gpt-oss", f"model.layers.1.mlp.experts.down_proj{part}"
    new = retrained(Export(folder)).tensors
    bad = new | {key: new[key].new_ones(shape)}
    assert_refused_then_reloaded(load_in_vllm(folder), bad, new, message)


def test_a_linear_layer_that_is_refused_keeps_its_last_bias(load_in_vllm, tmp_path):
    export, layer = source("llama", tmp_path), "model.layers.1.mlp.down_proj"
    model = load_in_vllm(tmp_path, "16bit")
    for _ in range(2):
        kept, export = export.tensors[f"{layer}.bias"], retrained(export)
        export.tensors[f"{layer}.bias"] = torch.randn_like(kept)
        damaged = export.tensors | {f"{layer}.weight_scale_2": torch.tensor(-1.0)}
        with pytest.raises(ValueError, match="1 of the model's layers kept their old"):
            send(model, damaged)
        assert torch.equal(model.get_parameter(f"{layer}.bias"), kept)
        send(model, export.tensors)
        assert not torch.equal(model.get_parameter(f"{layer}.bias"), kept)


@pytest.mark.parametrize(
    "layer", ["self_attn.k_proj", "self_attn.o_proj", "mlp.experts.2.down_proj"]
)
def test_a_reload_outlives_an_unquantized_weight(load_in_vllm, layer):
    new = retrained(Export(DATA / "modelopt")).tensors
    key = f"model.layers.1.{layer}.weight"
    bad = new | {key: torch.randn(len(new[key]), 2 * new[key].shape[1]).bfloat16()}
    model = load_in_vllm(DATA / "modelopt")
    assert_refused_then_reloaded(model, bad, new, "cannot load torch.bfloat16 .* as weight of")


def cut_off(tensors):
    yield from tensors
    raise OSError("the download broke off")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda sent: [*sent, ("model.layers.1.unknown", torch.ones(1))], "layers.1.unknown"),
        (lambda sent: [*sent, ("model.norm.weight", torch.ones(3))], "AssertionError"),
        (cut_off, "the download broke off"),
    ],
    ids=["an unknown name", "a norm of another size", "a source that fails"],
)
def test_a_reload_that_stops_halfway_leaves_whole_layers(load_in_vllm, tmp_path, spoil, message):
    old = source("llama", tmp_path)
    new = retrained(old)
    for key in filter(lambda key: key.endswith("bias"), list(new.tensors)):
        new.tensors[key] = torch.randn_like(new.tensors[key])
    first = {key: t for key, t in new.tensors.items() if key.startswith("model.layers.0.")}
    begun = {key: t for key, t in new.tensors.items() if ".1.self_attn.q_proj." in key}
    rest = {key: t for key, t in new.tensors.items() if key not in first | begun}
    model = load_in_vllm(old.save(tmp_path), "16bit")

    def addresses():
        return {tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())}

    def layers_of(model):
        layers = collections.defaultdict(list)
        for name, tensor in model.state_dict().items():
            layers[re.sub(r"\.(nvfp4\..*|\w+)$", "", name)].append(tensor.double().tolist())
        return layers

    before, olds = addresses(), layers_of(model)
    news = layers_of(load_in_vllm(new.save(tmp_path), "16bit"))
    start_reload(model)
    model.load_weights(spoil((first | begun).items()))
    model.load_weights(rest.items())
    with pytest.raises(ValueError, match=f"stopped halfway.*{message}"):
        finish_reload(model, None, torch.device("cpu"))
    renewed = {name: held for name, held in layers_of(model).items() if held != olds[name]}
    assert renewed and all(name.startswith("model.layers.0.") for name in renewed)
    assert renewed == {name: news[name] for name in renewed}
    send(model, new.tensors)
    assert layers_of(model) == news and addresses() == before


@pytest.mark.parametrize("last", [[], [("model.unknown", torch.ones(1))]])
def test_a_transfer_that_broke_off_leaves_nothing_for_the_next(load_in_vllm, tmp_path, last):
    old = Export(DATA / "modelopt")
    model, new = load_in_vllm(DATA / "modelopt"), retrained(old)
    start_reload(model)
    model.load_weights([*((key, t) for key, t in old.tensors.items() if "q_proj" in key), *last])
    send(model, new.tensors)
    found, wanted = our_tensors(model), our_tensors(load_in_vllm(new.save(tmp_path)))
    assert [name for name in wanted if not torch.equal(found[name], wanted[name])] == []


@pytest.mark.parametrize("left_out", ["nothing", "input_scale"])
def test_a_layer_with_no_memory_for_its_new_tensors(load_in_vllm, monkeypatch, left_out):
    """vLLM takes up a layer that lacks its input scales only at the end of the reload."""
    model, new = load_in_vllm(DATA / "modelopt", "16bit"), retrained(Export(DATA / "modelopt"))
    sent = {key: tensor for key, tensor in new.tensors.items() if left_out not in key}
    materialize, failures = meta.materialize_meta_tensor, [torch.OutOfMemoryError("out of memory")]

    def fail_for_the_first_codes(tensor):
        if tensor.dtype == torch.uint8 and failures:
            raise failures.pop()
        return materialize(tensor)

    monkeypatch.setattr(meta, "materialize_meta_tensor", fail_for_the_first_codes)
    assert_refused_then_reloaded(model, sent, sent, "out of memory")


def test_llama4_is_refused_before_a_weight_changes(load_in_vllm):
    folder, refusal = DATA / "families/llama4", "Llama 4 cannot be reloaded"
    model = load_in_vllm(folder)
    with pytest.raises(fp4.UnsupportedError, match=refusal):
        model.hybrid_fp4.validate_weight_reload()
    with pytest.raises(fp4.UnsupportedError, match=refusal):
        load_in_vllm(folder, weight_transfer_config={"backend": "ipc"})


def test_a_layer_with_no_memory_for_repacking_keeps_its_weights(load_in_vllm, monkeypatch):
    model, new = load_in_vllm(DATA / "modelopt"), retrained(Export(DATA / "modelopt")).tensors
    model.process_weights_after_loading = mock.Mock()

    def fail_once(*_, **__):
        patch.undo()
        raise torch.OutOfMemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(Builder, "experts", fail_once)
        assert_refused_then_reloaded(model, new, new, "out of memory")
    assert model.process_weights_after_loading.call_count == 2


def test_a_draft_that_is_built_with_the_targets_quantization(load_in_vllm, monkeypatch):
    """As DeepSeek's EAGLE head is. Its own config then names no method."""
    create = model_loader.BaseModelLoader.create_model

    def create_draft(loader, vllm_config, model_config, prefix):
        draft = copy.copy(model_config)
        draft.quantization = None
        return create(loader, vllm_config, draft, prefix)

    monkeypatch.setattr(model_loader.BaseModelLoader, "create_model", create_draft)
    new = retrained(Export(DATA / "modelopt")).tensors
    bad = {key: t for key, t in new.items() if not key.endswith("1.self_attn.o_proj.weight")}
    assert_refused_then_reloaded(load_in_vllm(DATA / "modelopt"), bad, new, "lacks weight of")


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("exporter", ["modelopt", "compressed-tensors"])
def test_a_rank_is_complete_before_the_other_ranks_experts_arrive(exporter):
    old, new = (served.random_stacks(EXPERTS, HIDDEN, 32) for _ in range(2))
    with on_rank(0, 2, True, activations="16bit"):
        runner = build_experts(config_of(exporter), 32)
        record_metadata_for_reloading(runner)
        layer = fill_experts(runner, old)
    tensors = expert_tensors(new, layer.quant_config.nvfp4_scheme)
    with pytest.raises(fp4.UnsupportedError, match="loaded already; use vLLM's reload_weights"):
        list(runner.load_weights(tensors.items()))
    start_reload(runner)
    list(runner.load_weights(sorted(tensors.items())))
    finish_reload(runner, None, torch.device("cpu"))
    x, (index, weights) = torch.randn(7, HIDDEN).bfloat16(), random_routing(7, "cpu", EXPERTS)
    wanted = served.experts_result(x, index.where(index < EXPERTS // 2, -1), weights, new)
    assert_close(layer.forward_modular(x, weights, index.int()), wanted, 2)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("rank", [0, 1])
def test_a_linear_layer_that_ranks_split_inside_a_block(rank):
    (old,), (new,) = (served.random_parts([8], 48) for _ in range(2))
    config, own = config_of("modelopt"), slice(24 * rank, 24 * rank + 24)
    with on_rank(rank, 2, activations="16bit"):
        layer = RowParallelLinear(48, 8, False, reduce_results=False, quant_config=config)
        record_metadata_for_reloading(layer)
        fill(layer, [old])
        start_reload(layer)
        for part, tensor in served.as_stored(new, config.nvfp4_scheme).items():
            parameter = getattr(layer, part)
            parameter.weight_loader(parameter, tensor)
        finish_reload(layer, None, torch.device("cpu"))
    x = torch.randn(7, 24).bfloat16()
    assert_close(layer(x)[0], x.double() @ new.dequantize(torch.float64)[:, own].T, 0.51)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("exporter", ["modelopt", "compressed-tensors"])
@pytest.mark.parametrize("ranks", [2, 4], ids=["a rank with padding", "a rank with nothing"])
def test_experts_that_ranks_split_inside_a_block(exporter, ranks):
    old, new = (served.random_stacks(EXPERTS, HIDDEN, 48) for _ in range(2))
    x, (index, weights) = torch.randn(7, HIDDEN).bfloat16(), random_routing(7, "cpu", EXPERTS)
    total = 0
    for rank in range(ranks):
        with on_rank(rank, ranks, activations="16bit"):
            runner = build_experts(config_of(exporter), 48)
            record_metadata_for_reloading(runner)
            layer = fill_experts(runner, old)
        start_reload(runner)
        list(runner.load_weights(expert_tensors(new, layer.quant_config.nvfp4_scheme).items()))
        finish_reload(runner, None, torch.device("cpu"))
        total += layer.forward_modular(x, weights, index.int()).double()
    assert relative_error(total, served.experts_result(x, index, weights, new)) < 0.01


@pytest.mark.full_only
@pytest.mark.skipif(IS_0_35, reason="vLLM 0.35 has no inproc back end")
def test_a_trainer_updates_an_engine_that_started_with_dummy_weights(tmp_path):
    export = uneven_export("modelopt")[0]
    options = {"load_format": "dummy", "weight_transfer_config": {"backend": "inproc"}}
    with running(DATA / "modelopt", **options) as engine:
        engine.start_weight_update()
        engine.update_weights({"update_info": {"weights": export.tensors.items()}})
        engine.finish_weight_update()
        answers = generate(engine)
    assert_matches(
        answers, fp4.load_model(export.save(tmp_path)), fp4.load_model(DATA / "modelopt"), 0.005
    )


@pytest.mark.full_only
def test_a_server_of_two_ranks_outlives_a_damaged_reload(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    old = Export(DATA / "modelopt")
    new, damaged = retrained(old), Export(DATA / "modelopt")
    del damaged.tensors["model.layers.1.mlp.experts.3.up_proj.weight_scale"]
    exports = old, damaged, new, new
    folders = [export.save(tmp_path / str(at)) for at, export in enumerate(exports)]
    os.truncate(folders[3] / "model.safetensors", 1000)
    tiny_tokenizer().save_pretrained(folders[0])
    flags = "--tensor-parallel-size", "2", "--enable-expert-parallel", "--no-enable-prefix-caching"
    with serving(folders[0], *flags) as server:

        def reload(folder):
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            server.post("collective_rpc", call)

        # Both ranks refuse the first, and only the last rank the second.
        for at, reason in ((3, "stopped halfway"), (1, "1 of the model's layers kept their old")):
            with pytest.raises(urllib.error.HTTPError) as failure:
                reload(folders[at])
            assert reason in failure.value.read().decode()
        kept = [server.complete(PROMPTS[0])]
        reload(folders[2])
        renewed = [server.complete(PROMPTS[0])]
    old_model, new_model = map(fp4.load_model, folders[::2])
    assert_matches(kept, old_model, new_model, 0.005)
    assert_matches(renewed, new_model, old_model, 0.005)
