"""Whole engines, against `load_model`. Each takes long to start, and so covers several things."""

import json

import pytest
import torch
from vllm import LLM
from vllm.compilation.counter import compilation_counter
from vllm.config import CompilationMode
from vllm.platforms.cpu import CpuPlatform

import hybrid_fp4 as fp4
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES, GLOBAL_SCALE, PARTS
from tests.in_vllm.engines import (
    ENGINE,
    PROMPTS,
    assert_matches,
    generate,
    reload,
    retrained,
    uneven_export,
)
from tests.in_vllm.servers import serving
from tests.support.checkpoints import DATA, Export, tiny_tokenizer
from tests.support.mxfp4 import gpt_oss_export
from tests.support.served import as_stored


@pytest.fixture
def piecewise_compiler(monkeypatch):
    """As on a GPU. The CPU platform would only trace the model, and not split it at attention."""
    configure = CpuPlatform.check_and_update_config

    def keep_the_mode(config):
        configure(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keep_the_mode))


def test_modelopt_in_w4a4_under_vllms_compiler_and_its_reload(piecewise_compiler, tmp_path):
    """In fp16, since each rounding to bf16 can move a quantized input by a whole code."""
    folder, new = DATA / "modelopt", retrained(Export(DATA / "modelopt"))
    new_folder = new.save(tmp_path / "new")
    new.tensors["model.layers.0.mlp.up_proj.weight_scale"].view(torch.uint8)[0, 0] = 255
    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        dtype="float16",
        additional_config={"hybrid_fp4": {"activations": "fp4"}},
        **ENGINE,
    )
    try:
        (weights,) = engine.collective_rpc("our_weights")
        answers = generate(engine)
        with pytest.raises(ValueError, match=r"1 of the model's layers kept .*gate_up_proj is dam"):
            reload(engine, new.save(tmp_path / "damaged"))
        assert generate(engine) != answers
        reload(engine, new_folder)
        new_answers = generate(engine)
    finally:
        engine.llm_engine.engine_core.shutdown()
    assert [mode for _, mode in weights.values()] == ["fp4"] * 7
    # One graph, which the attention of the two layers cuts in three.
    assert compilation_counter.num_graphs_seen == 1
    assert compilation_counter.num_backend_compilations == 3
    model, control = (
        fp4.load_model(folder, activations=mode, dtype=torch.float16) for mode in ("fp4", "16bit")
    )
    assert_matches(answers, model, control, 0.008)
    new_model, control = (
        fp4.load_model(new_folder, activations=mode, dtype=torch.float16)
        for mode in ("fp4", "16bit")
    )
    assert_matches(new_answers, new_model, control, 0.008)


def test_compressed_tensors_on_two_ranks_with_expert_parallelism(tmp_path):
    export, scheme = uneven_export("compressed-tensors")
    # Each rank gets 40 columns of this MLP, so both need the middle block.
    export.config["intermediate_size"] = 80
    for part, columns in ((CODES, 40), (BLOCK_SCALES, 5)):
        for layer in ("gate", "up", "down"):
            key = f"model.layers.0.mlp.{layer}_proj.{scheme.names[part]}"
            whole = export.tensors[key]
            export.tensors[key] = (whole[:, :columns] if layer == "down" else whole[:80]).clone()
    folder = export.save(tmp_path)
    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        **ENGINE,
    )
    try:
        for weights in engine.collective_rpc("our_weights"):
            shapes = [shape for shape, _ in weights.values()]
            attention = [[96, 64], [64, 32]]
            # The first MLP is fused, so its weight is the gate alone.
            assert shapes == [*attention, [40, 64], [64, 64], *attention, [2, 64, 32]]
        assert engine.collective_rpc("count_loaded_codes") == [0, 0]
        answers = generate(engine)
    finally:
        engine.llm_engine.engine_core.shutdown()
    control = fp4.load_model(DATA / "compressed-tensors")
    assert_matches(answers, fp4.load_model(folder), control, 0.005)


def test_gpt_oss_in_mxfp4_on_two_ranks(tmp_path):
    """The experts have three blocks of 32, so the second rank holds one and some padding."""
    export = gpt_oss_export(tmp_path, wide_rows=True, num_key_value_heads=2)
    folder = export.save(tmp_path)
    options = {"skip_tokenizer_init": True, "enforce_eager": True, "tensor_parallel_size": 2}
    engine = LLM(str(folder), **options, **ENGINE)
    try:
        for weights in engine.collective_rpc("our_weights"):
            assert list(weights.values()) == [[[4, 64, 64], "16bit"]] * 2
        assert engine.collective_rpc("count_loaded_codes") == [0, 0]
        answers = generate(engine)
    finally:
        engine.llm_engine.engine_core.shutdown()
    control = fp4.load_model(folder)
    control.model.layers[1].mlp.experts.activation = "silu"
    assert_matches(answers, fp4.load_model(folder), control, 0.02)


def save_mixed_export(folder):
    """FP8 output projections, cache scales and an NVFP4 head. As in older exports, only the side
    file lists the layers."""
    export, scheme = uneven_export("modelopt")
    tensors = export.tensors
    head = as_stored(fp4.quantize(tensors["lm_head.weight"]), scheme)
    tensors |= {f"lm_head.{part}": tensor for part, tensor in head.items()}
    layers = {key.rpartition(".")[0]: "NVFP4" for key in tensors if key.endswith(GLOBAL_SCALE)}
    for name in [name for name in layers if name.endswith("o_proj")]:
        *parts, input_scale = (tensors.pop(f"{name}.{part}") for part in PARTS)
        values = fp4.NVFP4Tensor.from_rowmajor(*parts).dequantize()
        tensors[f"{name}.weight_scale"] = scale = values.abs().max() / 448
        tensors[f"{name}.weight"] = (values / scale).to(torch.float8_e4m3fn)
        tensors[f"{name}.input_scale"] = input_scale * 6
        for side in "kv":
            tensors[name.replace("o_proj", f"{side}_proj.{side}_scale")] = torch.tensor(0.01)
        layers[name] = "FP8"
    settings = {"quant_algo": "MIXED_PRECISION", "producer": {"name": "modelopt"}}
    listed = {
        "kv_cache_quant_algo": "FP8",
        "quantized_layers": {name: {"quant_algo": kind} for name, kind in layers.items()},
    }
    export.config["quantization_config"] = {"quant_method": "modelopt"} | settings | listed
    with pytest.warns(UserWarning, match="dequantized 2 FP8 layers"):
        model = fp4.load_model(export.save(folder))
    export.config["quantization_config"] = {"quant_method": "modelopt"} | settings
    export.save(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings | listed}))
    tiny_tokenizer().save_pretrained(folder)
    return model


def test_a_server_of_a_mixed_checkpoint(tmp_path):
    model = save_mixed_export(tmp_path)
    with serving(tmp_path) as server:
        answers = [server.complete(PROMPTS[0])]
    assert_matches(answers, model, fp4.load_model(DATA / "modelopt"), 0.01)
