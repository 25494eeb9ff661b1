import hypothesis
import pytest
import torch

from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import registry
from tests.support.helpers import Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_forced_backend(monkeypatch):
    monkeypatch.delenv("HYBRID_FP4_BACKEND", raising=False)


def _backend(name):
    if name == "reference":
        return Backend(name, torch.device("cpu"))
    if not registry.kernels_for(name, target_of(default_device())):
        pytest.skip(f"{name} has no kernel for this GPU")
    return Backend(name, default_device())


_ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in registry.GPU_BACKENDS]


@pytest.fixture(params=["reference", *_ON_GPU])
def backend(request):
    return _backend(request.param)


@pytest.fixture(params=_ON_GPU)
def gpu_backend(request):
    return _backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
