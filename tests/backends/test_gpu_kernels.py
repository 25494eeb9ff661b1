"""Every configuration that this GPU supports, whether or not the dispatcher would pick it."""

import pytest

from hybrid_fp4.core.checking.cases import (
    cases_for,
    dense,
    experts,
    find_fault,
    run_case,
)
from hybrid_fp4.core.target import ARCHITECTURES, default_device, target_of
from hybrid_fp4.dispatch import registry
from hybrid_fp4.triton_kernels.sliced import kernel as sliced
from tests.support.busy import changed_results_of, large_cases
from tests.support.gemm_checks import assert_rows_may_move
from tests.support.ragged import every_width_and_height, narrows

pytestmark = pytest.mark.gpu

_HERE = target_of(default_device())
TARGET = _HERE if _HERE.capability else ARCHITECTURES["sm_90"]
KERNELS = [kernel for kernel in registry.gpu_kernels(TARGET) if any(cases_for(kernel, TARGET))]
NARROWING = [kernel for kernel in KERNELS if narrows(kernel)]


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_kernel_matches_float64(kernel):
    assert find_fault(kernel, TARGET, default_device()) is None


@pytest.mark.parametrize("kernel", NARROWING, ids=lambda kernel: kernel.name)
def test_every_width_and_every_height(kernel):
    """Each width has a main loop of its own, and the number of SMs decides the tiles' height."""
    device = default_device()
    for case, sms in every_width_and_height(kernel):
        target = TARGET._replace(sms=sms)
        assert run_case(kernel, case, target, device) is None


@pytest.mark.parametrize("kernel", sliced.KERNELS, ids=lambda kernel: kernel.name)
def test_slices_take_turns_in_one_buffer(kernel, monkeypatch):
    monkeypatch.setattr(sliced, "MAX_SLICE_BYTES", 2 << 20)
    cases = [
        dense(2100, 4000, 1024, gate="silu", bias=True, a_format="bf16"),
        experts(900, 1500, 1040, (0, 300, 890), a_format="fp16", b_row_scales=True),
    ]
    for case in cases:
        case = case._replace(problem=case.problem._replace(allow_fp8=True))
        if reason := kernel.declines(case.problem, TARGET):
            pytest.skip(reason)
        assert run_case(kernel, case, TARGET, default_device()) is None


def main_loops():
    """Every tile alone. Its splits share its main loop, so each route has those of one tile."""
    routes = {}
    for kernel in KERNELS:
        way = getattr(kernel, "split", 1), getattr(kernel, "streams", False)
        tile = getattr(kernel, "tile", None)
        is_own_loop = way == (1, False) or getattr(tile, "overlaps", False)
        routes.setdefault(kernel if is_own_loop else (getattr(tile, "route", None), way), kernel)
    return list(routes.values())


@pytest.mark.parametrize("kernel", main_loops(), ids=lambda kernel: kernel.name)
def test_the_same_bits_beside_busy_streams(kernel):
    cases = list(large_cases(kernel, TARGET))
    assert cases
    changed = {str(case): changed_results_of(kernel, case, TARGET, calls=100) for case in cases}
    assert not any(changed.values()), changed


@pytest.mark.parametrize(
    "kernel",
    [k for k in KERNELS if any(case.ends for case in cases_for(k, TARGET))],
    ids=lambda kernel: kernel.name,
)
def test_a_tokens_bits_do_not_depend_on_its_row(kernel):
    """An MoE layer orders an expert's rows by atomics."""
    case = [case for case in cases_for(kernel, TARGET) if case.ends][-1]
    problem = case.problem._replace(shapes=((300, 264, 2048),), count=2)
    # Rounding to 16 bits would hide most differences.
    case = case._replace(problem=problem.with_epilogue(out_format="fp32"), ends=(0, 300))
    run = kernel.load(case.problem, TARGET, default_device())
    assert_rows_may_move(case, run, default_device())
