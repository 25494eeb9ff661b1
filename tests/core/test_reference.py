"""The reference against the formulas, and the accuracy check against planted faults."""

import math

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core import tensor
from hybrid_fp4.core.checking import accuracy
from hybrid_fp4.core.checking.cases import dense, experts
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.epilogue import ACTIVATIONS, ClampedSwiGLU
from hybrid_fp4.core.reference import gemm as reference
from tests.support.helpers import CODE_VALUES, run_python

CPU = torch.device("cpu")
FORMULAS = {
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + torch.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + torch.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
}


def values_of(x):
    *_, rows, k = x.shape
    codes = torch.stack((x.data % 16, x.data // 16), -1).flatten(-2).long()
    scales = fp4.from_blocked(x.scales, rows, k // 16).double().repeat_interleave(16, -1)
    global_scale = x.global_scale if x.global_scale.ndim > 1 else x.global_scale[..., None, None]
    return torch.tensor(CODE_VALUES).double()[codes] * scales * global_scale


def computed(epilogue, group):
    out = torch.full_like(group.out, torch.nan, dtype=torch.float64)
    reference.compute(epilogue, [group._replace(out=out)])
    return out


@pytest.fixture(autouse=True)
def smallest_slices(monkeypatch):
    monkeypatch.setattr(tensor, "_SLICE_VALUES", 1)


def assert_computes(case, group, wanted):
    actual = computed(case.problem.epilogue, group)
    torch.testing.assert_close(actual, wanted, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
def test_batched_product_with_bias(activation, per_row):
    scales = {"a_row_scales": per_row, "b_row_scales": per_row}
    case = dense(300, 270, 48, 2, activation=activation, bias=True, **scales)
    (g,) = case.operands()
    wanted = values_of(g.a) @ values_of(g.b).mT + g.bias[:, None]
    assert_computes(case, g, FORMULAS[activation](wanted) if activation else wanted)


@pytest.mark.parametrize("gate", [*ACTIVATIONS, ClampedSwiGLU(0.5, 1.702, 1)], ids=str)
def test_experts_with_a_gate_and_biases(gate):
    case = experts(300, 140, 48, [7, 7, 290, 9], gate=gate, bias=True, a_row_scales=True)
    (g,) = case.operands()
    x = values_of(g.a) @ values_of(g.b).mT + g.bias[:, None]
    up = values_of(g.a) @ values_of(g.b2).mT + g.bias2[:, None]
    if gate in FORMULAS:
        every = FORMULAS[gate](x) * up
    else:
        x, up = x.where(x < 0.5, 0.5), up.where(up.abs() < 0.5, up.sign() / 2)
        every = x / (1 + torch.exp(-1.702 * x)) * (up + 1)
    assert_computes(case, g, torch.cat([every[0, :7], every[2, 7:290], torch.zeros(10, 140)]))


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


@pytest.mark.parametrize(
    "case",
    [
        dense(4, 8, 16384),
        dense(4, 8, 4096, gate="silu"),
        dense(16, 8, 1024, activation="relu2", bias=True),
        dense(16, 8, 1024, gate=ClampedSwiGLU(1.5, 1.702, 1), bias=True),
    ],
    ids=lambda case: case.problem.epilogue.activation,
)
@pytest.mark.parametrize("fault", ["unwritten", "two steps", "dropped block", "fp16 sums"])
def test_the_accuracy_check_catches(case, fault):
    problem = case.problem.with_epilogue(out_format="fp16" if fault == "two steps" else "fp32")
    (group,) = random_groups(problem, CPU, with_bias=case.bias)
    expected = [accuracy.expect(problem.epilogue, group)]
    out = group.out.copy_(expected[0].values)
    assert accuracy.first_mismatch([out], expected) is None
    if fault == "unwritten":
        out[3, 7] = torch.nan
    elif fault == "two steps":
        out.view(torch.int16).view(-1)[out.abs().argmax()] += 2
    elif fault == "dropped block":
        group.b.data[7, -8:] = 0
        out.copy_(computed(problem.epilogue, group))
    else:
        out.copy_(out.half())
    assert "wrong" in accuracy.first_mismatch([out], expected)
