"""The kernels for the norm and the router, from their Python entry points."""

import functools

import pytest
import torch

from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.ptx_kernels import norm, router
from tests.support import decoder_checks as checks
from tests.support.interpreter import call_interpreted


@pytest.fixture
def interpreted():
    """Wraps a function, so that it runs on an interpreted Hopper."""
    torch.manual_seed(0)
    return lambda function: functools.partial(call_interpreted, ARCHITECTURES["sm_90"], function)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        (torch.bfloat16, (3, 4096)),
        (torch.float16, (1, 4, 8)),
        (torch.bfloat16, (3, 2888)),
        (torch.float16, (3, 8200)),
        (torch.bfloat16, (1, 20480)),
    ],
)
def test_the_norm(interpreted, dtype, shape):
    assert norm.takes(dtype, shape[-1])
    checks.check_norm(interpreted(norm.add_rms_norm), "cpu", dtype, shape)


@pytest.mark.parametrize(
    "case",
    [(torch.bfloat16, 1, 16, 2048), (torch.float16, 25, 13, 32), (torch.bfloat16, 9, 3, 2400)],
)
def test_the_logits(interpreted, case):
    checks.check_logits(interpreted(router.logits), "cpu", *case)


@pytest.mark.parametrize("renormalizes", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        (torch.bfloat16, 10, 128, 8),
        (torch.float16, 4, 60, 4),
        (torch.float32, 5, 512, 32),
        (torch.bfloat16, 5, 3, 3),
    ],
)
def test_the_picks(interpreted, case, renormalizes):
    checks.check_top_k(interpreted(router.softmax_top_k), "cpu", *case, renormalizes)


def test_none_does_not_renormalize(interpreted, monkeypatch):
    """A config may have a `norm_topk_prob` of null, which vLLM's own op takes as false."""
    monkeypatch.setattr(helper_kernels, "_run", lambda kernel, _, *rest: interpreted(kernel)(*rest))
    checks.check_top_k(helper_kernels.softmax_top_k, "cpu", torch.float16, 4, 60, 4, None)


def test_nan_stays_in_its_token(interpreted):
    checks.check_that_nan_stays_in_its_token(interpreted(router.softmax_top_k), "cpu")
