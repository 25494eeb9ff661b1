"""vLLM's own ModelOpt code, with no flag, takes what `hybrid-fp4 quantize` writes.

vLLM offers NVFP4 kernels only on GPUs, so its emulation of them is offered on the CPU here.
"""

import pytest
import torch
from vllm import LLM
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.model_loader import get_model
from vllm.platforms import PlatformEnum

import hybrid_fp4 as fp4
from tests.in_vllm.engines import SMALL_ENGINE, assert_matches, generate
from tests.support.checkpoints import Export
from tests.support.helpers import bits
from tests.support.quantizing import quantized, saved_source, w4a4_flags


@pytest.fixture(autouse=True)
def emulated_kernels(monkeypatch):
    kernels = [linear.EmulationNvFp4LinearKernel]
    monkeypatch.setitem(linear._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, kernels)


def test_an_engine_runs_a_w4a4_export(tmp_path):
    source = saved_source(tmp_path / "source")
    out = quantized(source, tmp_path / "out", *w4a4_flags(source), "--ignore", "0.self_attn.k_proj")
    stock = {"quantization": None, "worker_extension_cls": "tests.in_vllm.worker.Extension"}
    engine = LLM(str(out), enforce_eager=True, **SMALL_ENGINE | stock)
    try:
        assert engine.collective_rpc("our_weights") == [{}]
        answers = generate(engine)
    finally:
        engine.llm_engine.engine_core.shutdown()
    model, control = (fp4.load_model(out, activations=mode) for mode in ("fp4", "16bit"))
    assert_matches(answers, model, control, 0.1)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("algorithm", ["NVFP4", "W4A16_NVFP4"])
def test_the_loader_fills_every_parameter_of_the_experts(tmp_path, monkeypatch, algorithm):
    """Experts are only loaded, since vLLM has no way to run them on a CPU."""
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(
        modelopt, "select_nvfp4_moe_backend", lambda **_: (modelopt.NvFp4MoeBackend.EMULATION, None)
    )
    method = modelopt.ModelOptNvFp4FusedMoE
    monkeypatch.setattr(method, "process_weights_after_loading", lambda *_: None)
    emulation = linear.EmulationNvFp4LinearKernel(linear.NvFp4LinearLayerConfig())
    monkeypatch.setattr(modelopt, "init_nvfp4_linear_kernel", lambda *_, **__: emulation)
    source = saved_source(tmp_path / "source", "qwen3_moe", num_experts_per_tok=1)
    flags = (*w4a4_flags(source), "--calibration-tokens", 2) if algorithm == "NVFP4" else ()
    out = quantized(source, tmp_path / "out", *flags)
    config = EngineArgs(str(out), enforce_eager=True, max_model_len=64).create_engine_config()
    with set_current_vllm_config(config):
        model = get_model(vllm_config=config)
    assert type(config.quant_config) is modelopt.ModelOptNvFp4Config
    assert config.quant_config.quant_method == algorithm

    (experts,) = (part for part in model.model.layers[1].modules() if hasattr(part, "w13_weight"))
    tensors = Export(out).tensors
    parts = ["weight", "weight_scale", "weight_scale_2"] + ["input_scale"] * bool(flags)
    for part in parts:
        for name, projections in (("w13", ["gate", "up"]), ("w2", ["down"])):
            wanted = [
                bits(tensors[f"model.layers.1.mlp.experts.{index}.{projection}_proj.{part}"])
                for index in range(8)
                for projection in projections
            ]
            assert bits(getattr(experts, f"{name}_{part}").data).equal(torch.cat(wanted))
