"""Sets vLLM's environment, before anything imports it. Child processes inherit it.

A process has one vLLM platform, so it runs either the tests marked `gpu` or the others.
"""

import os
import sys
from pathlib import Path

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
    "VLLM_CACHE_ROOT": str(Path(sys.prefix) / "cache"),
    "PYTHONPATH": str(Path(__file__).parents[2]),
}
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
