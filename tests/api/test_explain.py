"""`explain`, and a kernel's name as the back end."""

import pytest
import torch

import hybrid_fp4 as fp4
from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.bench.workload import call_api
from hybrid_fp4.core.checking.samples import random_groups
from hybrid_fp4.core.problem import OPS
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import registry
from tests.support.gemm_checks import assert_right


@pytest.mark.parametrize("arch", [*ARCHITECTURES, "sm_90a"])
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("m", [8, 333])
def test_the_candidates_start_with_the_choice(op, arch, m):
    plan = fp4.explain(op, m, 2048, 4096, arch=arch, a_dtype=torch.bfloat16)
    names, times = zip(*plan.candidates, strict=True)
    assert plan.backend in ("ptx", "triton")
    assert names[0] == plan.kernel
    assert 1 < len(set(names)) == len(names) <= 5
    assert times[0] > 0
    assert list(times) == sorted(times)


@pytest.mark.parametrize(
    ("a_dtype", "assumed"), [(None, "fp4"), (torch.float16, "fp16"), (torch.bfloat16, "bf16")]
)
def test_it_says_which_activations_it_assumed(a_dtype, assumed):
    plan = fp4.explain("gemm", 8, 64, 64, arch="cpu", a_dtype=a_dtype)
    assert (plan.backend, plan.activations, plan.candidates) == ("reference", assumed, [])
    assert f"activations='{assumed}'" in repr(plan)


@pytest.mark.parametrize("name", ["ptx", "triton", "reference"])
def test_the_variable_that_forces_a_back_end(name, monkeypatch):
    monkeypatch.setenv("HYBRID_FP4_BACKEND", name)
    assert fp4.explain("gemm", 8, 64, 64, arch="sm_90").backend == name


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    ("name", "backend"), [("wgmma_128x128", "ptx"), ("decode_64x64", "triton")]
)
def test_a_name_pins_its_kernel(op, name, backend):
    plan = fp4.explain(op, 128, 4096, 7168, arch="sm_90", gpu="NVIDIA H200", backend=name)
    assert (plan.backend, plan.kernel) == (backend, name)
    assert [kernel for kernel, _ in plan.candidates] == [name]


@pytest.mark.parametrize(
    ("name", "k", "arch", "reason"),
    [
        ("wgmma_128x128", 48, "sm_90", "multiple of 32"),
        ("wgmma_128x128_fp8", 64, "sm_90", "allow_fp8"),
        ("wgmma_128x128", 64, "sm_100", "not built for sm_100"),
    ],
)
def test_a_pinned_kernel_raises_where_it_declines(name, k, arch, reason):
    with pytest.raises(fp4.UnsupportedError, match=f"{name} cannot run.*{reason}"):
        fp4.explain("gemm", 8, 64, k, arch=arch, backend=name)


def test_a_pinned_kernel_never_falls_back_to_the_cpu():
    w = fp4.quantize(torch.randn(8, 32))
    with pytest.raises(fp4.UnsupportedError, match="wgmma_128x128 cannot run"):
        fp4.gemm(w, w, backend="wgmma_128x128")
    with pytest.raises(ValueError, match="or a kernel's name, got 'wgmma_1x1'"):
        fp4.gemm(w, w, backend="wgmma_1x1")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["direct_16x64_w4", "decode_64x64"])
@pytest.mark.parametrize(
    "shape",
    [
        "70x72x96",
        "dual_gemm 70x72x96",
        "[3,70]x72x96",
        "70x72x96 E=3",
        "grouped_dual_gemm 70x72x96 E=3",
    ],
)
def test_every_gemm_runs_the_pinned_kernel(name, shape, monkeypatch):
    problem, device = parse_shape(shape, "bf16"), default_device()
    kind, loaded = type(registry.kernels_by_name(target_of(device))[name]), []
    load = kind.load
    monkeypatch.setattr(
        kind, "load", lambda own, *rest: loaded.append(own.name) or load(own, *rest)
    )
    groups = random_groups(problem, device)
    call_api(problem, groups, name)
    assert loaded == [name]
    assert_right(problem, groups)
