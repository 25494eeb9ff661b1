"""The reference against the formulas, and the accuracy check against planted faults."""

import math

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core import accuracy, reference, tensor
from hybrid_fp4.core.samples import random_groups
from tests.helpers import CODE_VALUES, run_python

CPU = torch.device("cpu")
GATES = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: x * (x > 0),
}


def values_of(x):
    *_, rows, k = x.shape
    codes = torch.stack((x.data % 16, x.data // 16), -1).flatten(-2).long()
    scales = fp4.from_blocked(x.scales, rows, k // 16).double().repeat_interleave(16, -1)
    return torch.tensor(CODE_VALUES).double()[codes] * scales * x.global_scale[..., None, None]


def computed(activation, group):
    out = torch.full_like(group.out, torch.nan, dtype=torch.float64)
    reference.compute(activation, [group._replace(out=out)])
    return out


@pytest.fixture(autouse=True)
def smallest_slices(monkeypatch):
    monkeypatch.setattr(tensor, "_SLICE_VALUES", 1)


def test_batched_product_with_bias():
    (g,) = random_groups(parse_shape("300x270x48 L=2"), CPU, with_bias=True)
    wanted = values_of(g.a) @ values_of(g.b).mT + g.bias[:, None]
    torch.testing.assert_close(computed(None, g), wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("activation", GATES)
def test_experts_with_a_gate(activation):
    (g,) = random_groups(parse_shape("grouped_dual_gemm 300x140x48 E=4"), CPU, ends=[7, 7, 290, 9])
    gate, up = (values_of(g.a) @ values_of(b).mT for b in (g.b, g.b2))
    every = GATES[activation](gate) * up
    wanted = torch.cat([every[0, :7], every[2, 7:290], torch.zeros(10, 140)])
    torch.testing.assert_close(computed(activation, g), wanted, rtol=1e-12, atol=1e-12)


def test_autocast_changes_nothing():
    ((a, b, *_),) = random_groups(parse_shape("9x40x64"), CPU)
    wanted = fp4.gemm(a, b, out_dtype=torch.float32)
    with torch.autocast("cpu"):
        assert torch.equal(fp4.gemm(a, b, out_dtype=torch.float32), wanted)


def test_memory_stays_bounded():
    """The weights would take 1 GB as fp32."""
    script = """
import resource, torch, hybrid_fp4 as fp4
data = torch.full((32768, 4096), 0x22, dtype=torch.uint8)
b = fp4.NVFP4Tensor.from_blocked(data, torch.full((32768, 512), 0x38, dtype=torch.uint8))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
assert (fp4.gemm(torch.ones(1, 8192).half(), b) == 8192).all()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""
    assert int(run_python("-c", script)) < 400


@pytest.mark.parametrize("shape", ["4x8x16384", "dual_gemm 4x8x4096"])
@pytest.mark.parametrize("fault", ["unwritten", "two steps", "dropped block", "fp16 sums"])
def test_the_accuracy_check_catches(shape, fault):
    problem = parse_shape(shape)._replace(out_format="fp16" if fault == "two steps" else "fp32")
    (group,) = random_groups(problem, CPU)
    expected = [accuracy.expect(problem.activation, group)]
    out = group.out.copy_(expected[0].values)
    assert accuracy.first_mismatch([out], expected) is None
    if fault == "unwritten":
        out[3, 7] = torch.nan
    elif fault == "two steps":
        out.view(torch.int16).view(-1)[out.abs().argmax()] += 2
    elif fault == "dropped block":
        group.b.data[7, -8:] = 0
        out.copy_(computed(problem.activation, group))
    else:
        out.copy_(out.half())
    assert "wrong" in accuracy.first_mismatch([out], expected)
