"""Kernels with clusters, on a part of a GPU that cannot hold them."""

import contextlib

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.errors import ClusterTooLargeError
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import runners
from hybrid_fp4.dispatch.plan import choose
from hybrid_fp4.ptx_kernels.base import PtxKernel
from tests.support.gemm_checks import assert_right
from tests.support.helpers import captured

PROBLEM = parse_shape("40x1024x4096", "bf16")


@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
@pytest.mark.parametrize("limit", [1, 2, 4])
@pytest.mark.parametrize("shape", ["1x512x8192", "40x1024x4096", "4096x4096x4096"])
def test_the_choice_keeps_to_the_largest_cluster(arch, limit, shape):
    target = ARCHITECTURES[arch]._replace(max_cluster=limit)
    kernel = choose(parse_shape(shape), target, "auto").kernel
    assert kernel.backend == "ptx"
    assert kernel.program(parse_shape(shape), target).launches[-1].cluster <= limit


def test_each_call_takes_the_best_kernel_that_fits(monkeypatch, fresh_caches):
    class Loaded:
        def __init__(self, kernel):
            self.cluster = kernel.cluster

        def start(self, words):
            if self.cluster > limit:
                raise ClusterTooLargeError
            launched.append(self.cluster)

    monkeypatch.setattr(PtxKernel, "load", lambda kernel, *_: Loaded(kernel))
    monkeypatch.setattr(runners, "target_of", lambda _: ARCHITECTURES["sm_90"])
    run, launched = runners.runner_for(PROBLEM, torch.device("cpu"), "auto"), []
    for limit in (8, 2, 1, 8):  # noqa: B007
        run.start([0])
    assert launched[0] == launched[3] > 2 >= launched[1] >= launched[2] == 1


@contextlib.contextmanager
def green_stream(sms):
    """Its SMs are taken with no regard to clusters, which leaves room for those of two."""
    from cuda.bindings import driver as cuda

    def checked(status, *results):
        assert not status, status
        return results[0] if results else None

    device = checked(*cuda.cuDeviceGet(torch.cuda.current_device()))
    kind = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(*cuda.cuDeviceGetDevResource(device, kind))
    ignore_clusters = default_stream = non_blocking = 1
    parts = checked(*cuda.cuDevSmResourceSplitByCount(1, whole, ignore_clusters, sms))
    description = checked(*cuda.cuDevResourceGenerateDesc(parts[:1], 1))
    context = checked(*cuda.cuGreenCtxCreate(description, device, default_stream))
    stream = checked(*cuda.cuGreenCtxStreamCreate(context, non_blocking, 0))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
        yield
        torch.cuda.current_stream().synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "ptx"])
@pytest.mark.parametrize("sms", [2, 16])
def test_a_green_context(backend, sms):
    device = default_device()
    kernel = choose(PROBLEM, target_of(device), backend).kernel
    if kernel.cluster <= 2:
        pytest.skip("this GPU's choice has no large cluster")
    (group,) = random_groups(PROBLEM, device)

    def call():
        return fp4.gemm(group.a, group.b, out=group.out.fill_(torch.nan), backend=backend)

    on_whole_gpu = call().clone()
    with green_stream(sms):
        with pytest.raises(ClusterTooLargeError):
            kernel.load(PROBLEM, target_of(device), device)([group])
        call()
    assert_right(PROBLEM, [group])
    captured(call)[0].replay()
    assert torch.equal(group.out, on_whole_gpu)
