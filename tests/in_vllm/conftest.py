"""Sets vLLM's environment, before anything imports it. Child processes inherit it.

A process has one vLLM platform, so it runs either the tests marked `gpu` or the others.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest

os.environ |= {
    # Nothing is reported or downloaded, and ranks talk over loopback.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    # One process fewer for each engine, and tracing with no code generation after it.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")])
    ),
}
os.environ.setdefault("VLLM_CACHE_ROOT", str(Path(sys.prefix) / "cache"))
os.environ.pop("HYBRID_FP4_BACKEND", None)

import torch

if HAS_GPU := torch.cuda.is_available():
    from tests.in_vllm import cuda_stand_ins

    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
    cuda_stand_ins.install()
else:
    # The CPU platform, with vLLM's Triton kernels interpreted.
    os.environ |= {
        "VLLM_TARGET_DEVICE": "cpu",
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also start the slow engines")
    parser.addoption("--checkpoint", type=Path, help="a trained NVFP4 model, to serve on a GPU")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        slow = [item for item in items if item.get_closest_marker("full_only")]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if item not in slow]
    reason = "needs the GPU hidden: set CUDA_VISIBLE_DEVICES=" if HAS_GPU else "needs a GPU"
    for item in items:
        if bool(item.get_closest_marker("gpu")) != HAS_GPU:
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def inspect_models_in_this_process(monkeypatch):
    """vLLM would import itself anew for each architecture, to keep CUDA out of this process."""
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda job: job())


@pytest.fixture(autouse=True)
def fresh_rotary_embeddings(monkeypatch):
    """vLLM shares them among a process's models, with the first one's choice of compiled ops."""
    monkeypatch.setattr("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", {})


@pytest.fixture(scope="module")
def process_group(tmp_path_factory):
    """Of one rank, for tests that start no engine."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    store = tmp_path_factory.mktemp("ranks") / "store"
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


NEED_TORCHVISION = [
    "llama4.image_processing_llama4",
    "qwen2_vl.image_processing_qwen2_vl",
    "qwen2_vl.video_processing_qwen2_vl",
    "qwen3_vl.video_processing_qwen3_vl",
]


@pytest.fixture
def load_in_vllm(monkeypatch, process_group):
    """Builds and loads a model as a worker does, with no engine around it."""
    from vllm import _cpu_ops
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.layers.fused_moe import config as moe_config
    from vllm.model_executor.model_loader import get_model

    for name in NEED_TORCHVISION:
        monkeypatch.setitem(sys.modules, f"transformers.models.{name}", mock.MagicMock())
    # Loading calls these. None of them touches an NVFP4 weight.
    monkeypatch.setattr(torch.ops._C, "static_scaled_fp8_quant", lambda *_: None, raising=False)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(_cpu_ops, "causal_conv1d_weight_pack", lambda weight: weight)
    # On a CPU, vLLM 0.35 refuses experts with no gate.
    platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    monkeypatch.setattr(moe_config, "current_platform", platform)

    def load(folder, activations="auto", **arguments):
        config = EngineArgs(
            str(folder),
            quantization="hybrid_fp4",
            skip_tokenizer_init=True,
            language_model_only=True,
            enforce_eager=True,
            max_model_len=64,
            additional_config={"hybrid_fp4": {"activations": activations}},
            **arguments,
        ).create_engine_config()
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)

    return load
