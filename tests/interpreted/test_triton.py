"""Every Triton configuration that sm_100 can be given, as the installed Triton compiles it.

This also calibrates the interpreter on code that it was not written for. Triton swizzles in
software, so a wrong swizzle cannot cancel between writer and reader as it could with TMA.
"""

import itertools

import pytest

from hybrid_fp4.core.checking.cases import dense, experts, listed
from hybrid_fp4.core.epilogue import ACTIVATIONS, ClampedSwiGLU
from hybrid_fp4.core.formats import FLOAT_DTYPES
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.triton_kernels.dequantize import kernel as dequantize
from hybrid_fp4.triton_kernels.scaled import kernel as scaled
from hybrid_fp4.triton_kernels.versions import can_use_tma
from tests.support.gemm_checks import assert_right
from tests.support.interpreter import device_for, run, with_schedules

B200 = ARCHITECTURES["sm_100"]
KERNELS = dequantize.KERNELS + scaled.KERNELS
GATES = (*ACTIVATIONS, ClampedSwiGLU(1.5, 1.702, 1))


def dequantizes(kernel):
    return kernel in dequantize.KERNELS


def cases_for(kernel, turn):
    """Ragged edges, a K tail, empty groups, and in the first case a ring that wraps."""
    options = {
        "a_format": ("bf16", "fp16")[turn % 2] if dequantizes(kernel) else "fp4",
        "out_format": list(FLOAT_DTYPES)[turn % 3],
        "bias": turn % 4 != 1,
        "a_row_scales": not dequantizes(kernel) and turn % 3 != 1,
        "b_row_scales": turn % 3 != 0,
    }
    gated = options | {"gate": GATES[(turn + 3) % len(GATES)]}
    activated = options | {"activation": ACTIVATIONS[turn % len(ACTIVATIONS)]}
    m, n, step = kernel.block_m + 3, kernel.weight_rows + 8, 128 if dequantizes(kernel) else 256
    return [
        dense(m, n, 5 * step + 48, **options),
        experts(m, n // 2, step + 32, [0, 2, 1, m - 1], **gated),
        listed((1, n, 16), (m, 5, step + 64), **activated),
        dense(3, n // 2, kernel.split_k * step, count=2, **gated),
        experts(m, 8, 2 * step, [m + 9, 0], **activated),
    ]


def every_configuration():
    """A compile takes seconds, so only the first two cases go to every configuration."""
    others = itertools.cycle([2, 3, 4])
    for turn, kernel in enumerate(KERNELS):
        cases = cases_for(kernel, turn)
        if not kernel.declines(cases[0].problem, B200):
            yield from ((kernel, case) for case in cases[:2])
            if kernel.split_k == 1 or not dequantizes(kernel):
                yield kernel, cases[next(others)]


def check(kernel, case, schedule):
    groups = case.operands()
    run(device_for(kernel, schedule), kernel, case.problem, B200, groups)
    assert_right(case.problem, groups)
    ptx = "".join(binary.ptx for binary in kernel.build(case.problem, B200))
    assert ("kind::mxf4nvf4" in ptx) != dequantizes(kernel)


@pytest.mark.full_only
@pytest.mark.parametrize(("kernel", "case", "schedule"), with_schedules(every_configuration()))
def test_every_configuration(kernel, case, schedule):
    check(kernel, case, schedule)


@pytest.mark.parametrize(
    ("arch", "name", "case"),
    [
        ("sm_100", "scaled_128x128", dense(131, 136, 1344, 2, bias=True)),
        ("sm_100", "scaled_64x128_k4", experts(70, 40, 1088, [0, 3, 69], bias=True)),
        ("sm_100", "scaled_128x128", dense(131, 24, 1088, gate="silu", bias=True)),
        ("sm_120", "scaled_128x128", dense(131, 24, 576, gate="gelu", b_row_scales=True)),
        ("sm_120", "scaled_16x128", experts(21, 136, 704, [0, 3, 20], a_row_scales=True)),
        ("sm_120", "scaled_16x128", dense(3, 16, 256, 2, a_row_gap=5)),
        ("sm_120", "scaled_64x128_k4", listed((1, 136, 16), (67, 5, 1072), activation="relu2")),
    ],
    ids=str,
)
def test_dot_scaled_through_descriptors_and_on_sm_120(arch, name, case):
    target, groups = ARCHITECTURES[arch], case.operands()
    kernel = registry.kernels_by_name(target)[name]
    run(device_for(kernel), kernel, case.problem, target, groups)
    assert_right(case.problem, groups)
    ptx = "".join(binary.ptx for binary in kernel.build(case.problem, target))
    has_descriptors = case.problem.form != "list" and not case.problem.a_row_gap
    has_descriptors &= can_use_tma(target)
    assert ("cp.async.bulk.tensor" in ptx) == has_descriptors
