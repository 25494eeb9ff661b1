"""The PTX kernels build for each of their targets, with the intended MMA and with no spills."""

import re

import pytest

from hybrid_fp4.core.checking.cases import (
    all_cases,
)
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.examples import example_programs
from hybrid_fp4.ptx_kernels.nvfp4_output.checking import cases_for as quantizing_cases
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from tests.support.sample import sampled_builds, with_twins_left_to_full
from tests.support.sass import assert_cache_hints_are_legal

# By the first word of a kernel's name.
MMA_OF_FAMILY = {
    "direct": r"mma\.sync",
    "mma": r"mma\.sync",
    "ring": r"mma\.sync",
    "skinny": r"mma\.sync",
    "wgmma": r"wgmma\.mma_async",
    "tcgen05": r"tcgen05\.mma\S*kind::mxf4nvf4",
}
_STEP_AWAY_FROM_HOME = 11


def sources_of(kernel, case, target):
    return tuple(launch.source for launch in kernel.program(case.problem, target).launches)


def distinct_builds(family, target):
    """Kernels that differ only in their launch share their sources."""
    builds = {}
    for kernel in family.kernels:
        for index, case in enumerate(all_cases(kernel, target) + quantizing_cases(kernel, target)):
            sources, name = sources_of(kernel, case, target), f"{target.arch}-{kernel.name}-{index}"
            builds.setdefault(sources, pytest.param(kernel, sources, target, id=name))
    return list(builds.values())


def every_build():
    """All on the architecture that a family was written for, and some on each of the rest."""
    for family in (family for family in registry.FAMILIES if family.backend == "ptx"):
        # Two of the ring's main loops exist only on GPUs that it has not run on.
        homes = {min(family.run_on or family.capabilities), *[120] * (family.name == "ring")}
        targets = [t for t in ARCHITECTURES.values() if t.capability in family.capabilities]
        for turn, target in enumerate(targets):
            every = distinct_builds(family, target)
            yield from every if target.capability in homes else every[turn::_STEP_AWAY_FROM_HOME]


def assert_builds_cleanly(kernel, sources, target):
    for source in sources:
        ptx, log, cubin = compile_source(source, target.capability)
        assert " 0 bytes stack frame, 0 bytes spill stores" in log
        assert b"__cuda_syscall" not in cubin
        # Such as C7510, serialized wgmma, or C7508, an ignored register budget.
        assert not re.search(r"warning|\(C75\d\d\)", log), log
        assert_cache_hints_are_legal(ptx, cubin)
        if source.entry.endswith("_gemm"):
            gemm = ptx
    assert re.search(MMA_OF_FAMILY[kernel.name.split("_")[0]], gemm)


@pytest.mark.parametrize("build", sampled_builds("ptx"), ids=str)
def test_the_sample_builds(build):
    assert_builds_cleanly(build.kernel, sources_of(*build), build.target)


@pytest.mark.full_only
@pytest.mark.parametrize(("kernel", "sources", "target"), list(every_build()))
def test_builds(kernel, sources, target):
    assert_builds_cleanly(kernel, sources, target)


@pytest.mark.parametrize("target", with_twins_left_to_full(ARCHITECTURES.values()))
def test_the_kernels_outside_the_families_build(target):
    programs = example_programs(target)
    for source in {launch.source for program in programs for launch in program.launches}:
        ptx, log, cubin = compile_source(source, target.capability)
        assert " 0 bytes stack frame, 0 bytes spill stores" in log
        assert b"__cuda_syscall" not in cubin
        assert not re.search(r"div\.(approx|full)", ptx)
