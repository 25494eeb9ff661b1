"""The kernels for the norm and the router, on a GPU."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.dispatch import helper_kernels
from tests.support import decoder_checks as checks
from tests.support.busy import changed_results
from tests.support.helpers import poison_new_tensors

pytestmark = pytest.mark.gpu
DTYPES = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def poisoned_and_never_on_the_reference(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("HYBRID_FP4_BACKEND", "ptx")
    poison_new_tensors(monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 4096), (2, 700, 2888), (5, 8), (33, 7168), (4, 20480)])
def test_the_norm(dtype, shape):
    checks.check_norm(helper_kernels.add_rms_norm, "cuda", dtype, shape)


def test_the_norm_of_strided_and_misaligned_tensors():
    def on_views(*arguments):
        *tensors, epsilon = arguments
        views = [torch.cat((t[..., :1], t), -1)[..., 1:] for t in tensors]
        return helper_kernels.add_rms_norm(*views, epsilon)

    checks.check_norm(on_views, "cuda", torch.bfloat16, (7, 256))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 128, 2048), (128, 128, 2048), (25, 13, 32), (9, 256, 7200)])
def test_the_logits(dtype, sizes):
    checks.check_logits(helper_kernels.router_logits, "cuda", dtype, *sizes)


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize(
    "sizes", [(1, 128, 8), (256, 128, 8), (7, 60, 4), (50, 512, 32), (5, 3, 3)]
)
def test_the_picks(dtype, sizes, renormalizes):
    checks.check_top_k(helper_kernels.softmax_top_k, "cuda", dtype, *sizes, renormalizes)


def test_nan_stays_in_its_token():
    checks.check_that_nan_stays_in_its_token(helper_kernels.softmax_top_k, "cuda")


@pytest.mark.parametrize("tokens", [1, 32])
def test_a_chain_of_early_starts_keeps_its_bits_beside_busy_streams(monkeypatch, tokens):
    """Each launch starts while the one before runs, and reuses memory that earlier ones read."""
    monkeypatch.undo()
    with torch.device("cuda"):
        sizes = (256, 2048), (256, 2048), (2048, 256)
        experts = fp4.nn.Experts(*(fp4.quantize(torch.randn(64, *size) / 32) for size in sizes))
        weight, gate = fp4.quantize(torch.randn(2048, 2048) / 32), torch.randn(64, 2048).bfloat16()
        start, gain = torch.randn(tokens, 2048).bfloat16(), torch.rand(2048).bfloat16()

    def layers(between):
        x = residual = start
        for _ in range(3):
            x = between(fp4.gemm(x, weight))
            x, residual = between(helper_kernels.add_rms_norm(x, residual, gain, 1e-5))
            logits = between(helper_kernels.router_logits(x, gate))
            weights, index = between(helper_kernels.softmax_top_k(logits, 8, True, None))
            x = between(experts(x, index, weights))
            x, residual = between(helper_kernels.add_rms_norm(x, residual, gain, 1e-5))
        return x

    one_by_one = layers(lambda result: torch.cuda.synchronize() or result)
    out = torch.empty_like(start)
    assert changed_results(lambda: out.copy_(layers(lambda result: result)), [out], 200) == 0
    assert torch.equal(out, one_by_one)
