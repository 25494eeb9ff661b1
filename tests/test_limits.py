"""Sizes past the limits are refused at once, and caches stay bounded."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.core.memo import Memo


@pytest.mark.parametrize(
    ("sizes", "options", "words"),
    [
        ((1, 1, 2**20 + 16), {}, "K must"),
        ((2**30 + 1, 1, 16), {}, "rows of a"),
        ((1, 2**29, 16), {"batch": 3}, "N, over the whole stack"),
        ((1, 1, 16), {"batch": 2**20 + 1}, "length of a stack"),
        ((2**18, 1, 2**20), {}, "values of a"),
        ((1, 2**18, 2**20), {}, "values of the weights"),
        ((2**19, 2**19, 16), {}, "values of the output"),
    ],
)
def test_a_larger_product_is_refused(sizes, options, words):
    with pytest.raises(ValueError, match=words):
        fp4.explain("gemm", *sizes, **options)


def test_nothing_is_allocated_first():
    """The tensors are views of a few bytes, and any copy or result would need terabytes."""
    x = torch.zeros(1, 16, dtype=torch.float16)
    with pytest.raises(ValueError, match="at most"):
        fp4.quantize(x.expand(2**38, 16))
    with pytest.raises(ValueError, match="at most"):
        fp4.gemm(x.expand(2**30, 16), fp4.quantize(x.expand(4096, 16)))


def test_a_memo_stays_within_its_capacity():
    memo = Memo(capacity=10)
    for key in range(100):
        assert memo.store(key, -key, size=3) == memo[key] == -key
        assert len(memo) <= 3
