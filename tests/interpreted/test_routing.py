"""The kernels that take tokens to their experts and back, from their Python entry points."""

import pytest
import torch

from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.reference import routing as reference
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.ptx_kernels import routing
from tests.support.interpreter import call_interpreted


def interpret(arch, function, *arguments):
    return call_interpreted(ARCHITECTURES[arch]._replace(sms=2), function, *arguments)


def assert_combines(arch, rows, places, weights):
    result = interpret(arch, routing.combine, rows, places, weights)
    wanted = (rows[places].double() * (weights * (places >= 0)).unsqueeze(-1)).sum(1)
    torch.testing.assert_close(result.double(), wanted, rtol=torch.finfo(rows.dtype).eps, atol=1e-6)


@pytest.mark.parametrize(
    ("arch", "dtype", "index_dtype", "tokens", "top_k", "width", "experts"),
    [
        ("sm_90", torch.bfloat16, torch.int64, 1, 8, 2064, 128),
        ("sm_100", torch.float16, torch.int32, 13, 11, 16, 32),
        ("sm_80", torch.float32, torch.int64, 40, 2, 48, 3),
        ("sm_90", torch.bfloat16, torch.int64, 33, 7, 16, 40),
    ],
)
def test_there_and_back(arch, dtype, index_dtype, tokens, top_k, width, experts):
    torch.manual_seed(0)
    x, weights = torch.randn(tokens, width).to(dtype), torch.rand(tokens, top_k)
    index = torch.randint(-1, experts + 1, (tokens, top_k), dtype=index_dtype)
    rows, ends, places = interpret(arch, routing.spread, x, index, experts)
    named = (index >= 0) & (index < experts)
    assert ends.tolist() == index[named].bincount(minlength=experts).cumsum(0).tolist()
    assert sorted(places[named].tolist()) == list(range(ends[-1]))
    assert (places[~named] == -1).all()
    assert torch.equal(torch.searchsorted(ends, places[named], right=True), index[named].long())
    assert torch.equal(rows[places[named]], x[named.nonzero()[:, 0]])
    assert_combines(arch, torch.randn_like(rows), places, weights)


@pytest.mark.parametrize("width", [1, 4, 7, 100, 131])
@pytest.mark.parametrize(
    ("arch", "name"), [("sm_90", "bf16"), ("sm_100", "fp16"), ("sm_80", "fp32")]
)
def test_rows_of_any_width_are_combined(arch, name, width):
    torch.manual_seed(0)
    rows, weights = torch.randn(27, width).to(FLOAT_DTYPES[name]), torch.rand(3, 9)
    places = (torch.randperm(27) - 4).clamp(min=-1).int().view(3, 9)
    assert_combines(arch, rows, places, weights)


def test_spread_refuses_rows_that_it_would_cut_off():
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        interpret("sm_90", routing.spread, torch.ones(1, 5), torch.zeros(1, 1).int(), 1)


def test_sorting_alone_names_the_token_of_each_row():
    torch.manual_seed(0)
    index = torch.randint(-1, 6, (37, 3))
    offsets, places = (torch.full(size, -7, dtype=torch.int32) for size in ((5 + 111,), (37, 3)))
    interpret("sm_90", routing.sort_picks, index, offsets, places)
    rows, ends, wanted_places = reference.spread(torch.arange(37).view(37, 1), index, 5)
    assert torch.equal(offsets[:5], ends)
    sources, is_placed = offsets[5:], wanted_places >= 0
    assert torch.equal(places >= 0, is_placed)
    assert torch.equal(sources[places[is_placed]], rows[wanted_places[is_placed], 0].int())
    assert torch.equal(torch.searchsorted(ends, places[is_placed], right=True), index[is_placed])
    assert sorted(sources.tolist()) == sorted(rows.flatten().tolist())
