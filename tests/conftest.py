import hypothesis
import pytest
import torch

from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import registry, runners
from tests.support.backends import BACKENDS, GPU_BACKENDS, interpreted_choices
from tests.support.caches import clear_caches
from tests.support.gemm_checks import Backend

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="compile and interpret every kernel, rather than a sample of each family",
    )


def _needs_full(item):
    return item.get_closest_marker("full_only") and not item.get_closest_marker("gpu")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=list(filter(_needs_full, items)))
        items[:] = [item for item in items if not _needs_full(item)]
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


@pytest.fixture
def fresh_caches():
    """Makes the library forget its choices, tables, verdicts and warnings, as in a new process.

    That happens before the test and after it. A test that calls the fixture gets it once more.
    """
    clear_caches()
    yield clear_caches
    clear_caches()


def _gpu_backend(name):
    if not registry.kernels_for(name, target_of(default_device())):
        pytest.skip(f"{name} has no kernel for this GPU")
    return Backend(name, default_device())


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    if request.param == "reference":
        return Backend("reference", torch.device("cpu"))
    if request.param == "interpreted":
        request.getfixturevalue("fresh_caches")
        monkeypatch.setattr(runners, "choices", interpreted_choices)
        return Backend("auto", torch.device("cpu"))
    return _gpu_backend(request.param)


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    return _gpu_backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
