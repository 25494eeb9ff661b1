"""The same bits under contention, and no growth over many calls."""

import gc
import sys

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.target import default_device, target_of
from hybrid_fp4.dispatch import registry, runners
from tests.support.busy import changed_results, changed_results_of, large_cases

TARGET = target_of(default_device())


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", registry.gpu_kernels(TARGET), ids=lambda kernel: kernel.name)
def test_every_kernel_keeps_its_bits_beside_busy_streams(kernel):
    cases = list(large_cases(kernel, TARGET))
    if not cases:
        pytest.skip("this GPU cannot run the kernel")
    changed = {str(case): changed_results_of(kernel, case, TARGET, calls=200) for case in cases}
    assert not any(changed.values()), changed


@pytest.mark.parametrize("tokens", [1, 32, 1024])
@pytest.mark.parametrize(
    "options", [{}, {"activations": "fp4"}, {"allow_fp8": True}], ids=["W4A16", "W4A4", "fp8"]
)
def test_a_layer_keeps_its_bits_beside_busy_streams(gpu_backend, monkeypatch, tokens, options):
    """With the routing and the quantizer, and with the kernels that `auto` picks."""
    monkeypatch.setenv("HYBRID_FP4_BACKEND", gpu_backend.name)
    with gpu_backend.device:
        sizes = (768, 2048), (768, 2048), (2048, 768)
        weights = (fp4.quantize(torch.randn(128, n, k).half() / k**0.5) for n, k in sizes)
        layer = fp4.nn.Experts(*weights, **options)
        x = torch.randn(tokens, 2048).bfloat16()
        scores, index = torch.randn(tokens, 128).softmax(-1).topk(8)
    out = torch.empty_like(x)
    assert changed_results(lambda: out.copy_(layer(x, index, scores)), [out], calls=1000) == 0


def test_nothing_grows_over_100_000_calls_with_changing_m(gpu_backend):
    x = torch.randn(500, 256, device=gpu_backend.device).half()
    w = fp4.quantize(x[:64])

    def usage_after(rounds):
        for m in list(range(1, 501)) * rounds:
            fp4.gemm(x[:m], w, backend=gpu_backend.name)
        gc.collect()
        sizes = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), len(runners._loaded)
        return sizes, sys.getallocatedblocks()

    (sizes, objects), (later_sizes, later_objects) = usage_after(3), usage_after(200)
    assert later_sizes == sizes
    assert later_objects - objects < 1000
