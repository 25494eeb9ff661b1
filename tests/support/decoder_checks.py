"""Checks of the norm and the router against float64, for the interpreter and for a GPU.

Each takes the function to call, and the device of its arguments.
"""

import torch

EPSILON = 1e-5


def assert_rounded_once(found, wanted, slack):
    """`slack` is what the fp32 arithmetic may lose."""
    kind = torch.finfo(found.dtype)
    limit = wanted.abs() * kind.eps / 2 + kind.smallest_normal * kind.eps + slack
    assert ((found.cpu().double() - wanted).abs() <= limit).all()


def check_norm(add_rms_norm, device, dtype, shape):
    x, residual = (torch.randn(shape).mul(gain).to(dtype) for gain in (1, 30))
    # A row of zeros is finite only thanks to epsilon, and a tiny one shows its value.
    for tensor in (x, residual):
        tensor.view(-1, shape[-1])[1:2] = 0
        tensor.view(-1, shape[-1])[2:3] *= 1e-4
    weight = torch.randn(shape[-1]).to(dtype)
    normed, total = add_rms_norm(x.to(device), residual.to(device), weight.to(device), EPSILON)
    exact = x.double() + residual.double()
    wanted = exact * (exact.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * weight.double()
    assert normed.shape == total.shape == shape
    assert normed.dtype == total.dtype == dtype
    assert_rounded_once(total, exact, exact.abs() * 2**-23)
    assert_rounded_once(normed, wanted, wanted.abs() * 2**-20)


def check_logits(router_logits, device, dtype, tokens, experts, k):
    x, weight = torch.randn(tokens, k).to(dtype), torch.randn(experts, k).to(dtype)
    found = router_logits(x.to(device), weight.to(device))
    magnitudes = x.double().abs() @ weight.double().abs().T
    assert (found.shape, found.dtype) == ((tokens, experts), dtype)
    assert_rounded_once(
        found, x.double() @ weight.double().T, magnitudes * (8 + k**0.5 / 4) / 2**23
    )


def check_top_k(softmax_top_k, device, dtype, tokens, experts, top_k, renormalizes):
    logits = torch.randn(tokens, experts).mul(3).to(dtype)
    # Ties, zeros of both signs, and experts that a model has masked out.
    logits[1::4] = logits[1::4].mul(0.2).round()
    logits[2::4, 1:] = -torch.inf
    logits[3::4] -= 300
    is_padding = torch.arange(tokens) % 5 == 4
    logits[is_padding] = torch.nan
    mask = is_padding.to(device) if is_padding.any() else None
    weights, index = (t.cpu() for t in softmax_top_k(logits.to(device), top_k, renormalizes, mask))
    assert (weights.dtype, index.dtype) == (torch.float32, torch.int32)
    for token, row in enumerate(logits.double()):
        values = row.tolist()
        picks = sorted(range(experts), key=lambda expert: -values[expert])[:top_k]
        wanted = row[picks].softmax(0) if renormalizes else row.softmax(0)[picks]
        if is_padding[token]:
            picks, wanted = [-1] * top_k, torch.zeros_like(wanted)
        assert index[token].tolist() == picks
        torch.testing.assert_close(weights[token].double(), wanted, rtol=4e-6, atol=1e-30)


def check_that_nan_stays_in_its_token(softmax_top_k, device):
    logits = torch.randn(3, 40)
    logits[1, 7], logits[2] = torch.nan, -torch.nan
    weights, index = softmax_top_k(logits.to(device), 4, True, None)
    assert weights.isnan().tolist() == [[False] * 4, [True] * 4, [True] * 4]
    assert all(len(set(picks) & set(range(40))) == 4 for picks in index.tolist())
