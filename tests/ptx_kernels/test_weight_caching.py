"""A prefetch or an eviction policy changes no result, so only these tests see them."""

import pytest

from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry

HOPPER = ARCHITECTURES["sm_90"]


def cachings(shape, target=HOPPER):
    problem = parse_shape(shape, "bf16")
    for kernel in registry.kernels_for("ptx", target):
        if kernel.declines(problem, target) is None:
            for launch in kernel.program(problem, target).launches:
                members = launch.params.fields
                if "records" in members:
                    members = members["records"].items[0].fields
                if "caching" in members:
                    yield launch, members["caching"].fields


@pytest.mark.parametrize(
    "shape",
    [
        "gemm 1x4096x14336",
        "gemm 3x1037x16416",
        "gemm 40x1400x4128 L=3",
        "dual_gemm 12x14336x4096",
        "grouped_dual_gemm 256x768x2048 E=128",
        "grouped_gemm 5x2900x2080 E=3",
    ],
)
def test_the_stretches_are_aligned_apart_and_inside_the_weights(shape):
    problem = parse_shape(shape, "bf16")
    ((_, n, k),) = problem.shapes
    active = [(launch, fields) for launch, fields in cachings(shape) if fields["ctas"]]
    assert active
    for launch, fields in active:
        ctas, stride, size = fields["ctas"], fields["stride"], fields["bytes"]
        assert ctas <= launch.blocks
        assert stride % 16 == size % 16 == 0
        assert 0 < size <= stride
        assert ctas * stride <= problem.count * n * k // 2


@pytest.mark.parametrize(
    ("shape", "arch"),
    [
        ("gemm 1x2048x4096", "sm_90"),
        ("gemm 96x4096x14336", "sm_90"),
        ("grouped_gemm 64x2048x768 E=128", "sm_90"),
        ("grouped_gemm [3,5]x2048x4096", "sm_90"),
        ("gemm 1x4096x14336", "sm_120"),
    ],
)
def test_nothing_is_prefetched_where_it_has_not_been_seen_to_pay(shape, arch):
    assert {fields["ctas"] for _, fields in cachings(shape, ARCHITECTURES[arch])} == {0}


@pytest.mark.parametrize(
    ("shape", "arch", "least_block_m"),
    [
        ("gemm 1x2048x4096", "sm_90", 8),
        ("dual_gemm 32x14336x4096", "sm_90", 32),
        ("grouped_gemm 256x2048x768 E=128", "sm_90", 8),
        ("gemm 96x4096x14336", "sm_90", None),
        ("grouped_gemm 1024x2048x768 E=128", "sm_90", None),
        ("grouped_gemm [3,5]x2048x4096", "sm_90", None),
        ("gemm 1x4096x14336", "sm_120", None),
    ],
)
def test_weights_are_evicted_first_where_one_tile_of_few_tokens_reads_them(
    shape, arch, least_block_m
):
    for launch, fields in cachings(shape, ARCHITECTURES[arch]):
        block_m = dict(launch.source.defines)["BLOCK_M"]
        assert fields["evicts_first"] == (least_block_m is not None and block_m >= least_block_m)
