"""Each family's sample gives the right result. The compile tests check the same binaries."""

import itertools

import pytest

from hybrid_fp4.core.checking.cases import operands_and_reference
from tests.support.gemm_checks import assert_right
from tests.support.interpreter import SCHEDULES, device_for, run
from tests.support.sample import sampled_builds


def is_modelled(build):
    """The interpreter has no FP8 form of `tcgen05.mma`, so those binaries are only compiled."""
    return not (build.kernel.rounds_to_fp8 and build.target.has_tensor_memory)


@pytest.mark.parametrize(
    ("build", "schedule"),
    [
        pytest.param(build, schedule, id=f"{build}-{schedule}")
        for build, schedule in zip(
            filter(is_modelled, sampled_builds()), itertools.cycle(SCHEDULES)
        )
    ],
)
def test_the_result_is_right(build, schedule):
    kernel, case, target = build
    groups, for_reference = operands_and_reference(case)
    run(device_for(kernel, schedule), kernel, case.problem, target, groups)
    assert_right(case.problem, for_reference, kernel.rounds_to_fp8)
