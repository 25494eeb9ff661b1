"""The kernels that take tokens to their experts and back."""

import pytest
import torch

from hybrid_fp4.core import routing as reference
from hybrid_fp4.core.formats import FLOAT_NAMES
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.ptx_kernels.routing import describe_combine, describe_spread
from tests.interpreted.running import start_ptx
from tests.ptxsim import Device, shuffled


def run(program, target, inputs, outputs):
    device = Device(shuffled(1))
    for index, tensor in enumerate((*inputs, *outputs)):
        is_input = index < len(inputs)
        device.map(f"tensor {index}", tensor if is_input else tensor.fill_(-7), is_input)
    words = [0, *(tensor.data_ptr() for tensor in (*inputs, *outputs))]
    start_ptx(device, program.launches[0], words, target.capability)


@pytest.mark.parametrize(
    ("arch", "dtype", "index_dtype", "tokens", "top_k", "width", "experts"),
    [
        ("sm_90", torch.bfloat16, torch.int64, 1, 8, 2064, 128),
        ("sm_100", torch.float16, torch.int32, 13, 11, 16, 32),
        ("sm_80", torch.float32, torch.int64, 40, 2, 48, 3),
    ],
)
def test_there_and_back(arch, dtype, index_dtype, tokens, top_k, width, experts):
    target, vectors = ARCHITECTURES[arch]._replace(sms=2), width * dtype.itemsize // 16
    x, weights = torch.randn(tokens, width).to(dtype), torch.rand(tokens, top_k)
    index = torch.randint(-1, experts + 1, (tokens, top_k), dtype=index_dtype)
    rows, ends, places = reference.empty_spread(x, index, experts)
    program = describe_spread(index_dtype is torch.int64, tokens, top_k, vectors, experts, target)
    run(program, target, (x, index), (rows, ends, places))
    named = (index >= 0) & (index < experts)
    assert ends.tolist() == index[named].bincount(minlength=experts).cumsum(0).tolist()
    assert sorted(places[named].tolist()) == list(range(ends[-1]))
    assert (places[~named] == -1).all()
    assert torch.equal(torch.searchsorted(ends, places[named], right=True), index[named].long())
    assert torch.equal(rows[places[named]], x[named.nonzero()[:, 0]])

    rows, result = torch.randn_like(rows), torch.empty_like(x)
    program = describe_combine(FLOAT_NAMES[dtype], "fp32", tokens, top_k, vectors, target)
    run(program, target, (rows, places, weights), (result,))
    wanted = (rows[places].double() * (weights * named).unsqueeze(-1)).sum(1)
    torch.testing.assert_close(result.double(), wanted, rtol=torch.finfo(dtype).eps, atol=1e-6)
