"""Every PTX configuration builds for each of its targets, with the MMA that is meant, no spills."""

import re

import pytest

from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.examples import example_programs
from hybrid_fp4.ptx_kernels.runtime.compiler import compile_source
from tests.support.gathered import gathering_cases

MMA_OF_FAMILY = {
    "direct": r"mma\.sync",
    "mma": r"mma\.sync",
    "wgmma": r"wgmma\.mma_async",
    "tcgen05": r"tcgen05\.mma\S*kind::mxf4nvf4",
}
SAMPLE_STEP = 11


def sources_of(kernel, case, target):
    return tuple(launch.source for launch in kernel.program(case.problem, target).launches)


def distinct_builds(family, target):
    """Kernels that differ only in their launch share their sources."""
    builds = {}
    for kernel in family.kernels:
        for index, case in enumerate(
            [*cases_for(kernel, target), *gathering_cases(kernel, target)]
        ):
            sources, name = sources_of(kernel, case, target), f"{target.arch}-{kernel.name}-{index}"
            builds.setdefault(sources, pytest.param(kernel, sources, target, id=name))
    return list(builds.values())


def builds():
    """All on the architecture that a family was written for, and a sample on each of the rest."""
    for family in (family for family in registry.FAMILIES if family.backend == "ptx"):
        home = min(family.run_on or family.capabilities)
        targets = [t for t in ARCHITECTURES.values() if t.capability in family.capabilities]
        for turn, target in enumerate(targets):
            every = distinct_builds(family, target)
            yield from every if target.capability == home else every[turn::SAMPLE_STEP]


@pytest.mark.parametrize(("kernel", "sources", "target"), list(builds()))
def test_builds(kernel, sources, target):
    for source in sources:
        ptx, log, cubin = compile_source(source, target.capability)
        assert " 0 bytes stack frame, 0 bytes spill stores" in log
        assert b"__cuda_syscall" not in cubin
        # Such as C7510, serialized wgmma, or C7508, an ignored register budget.
        assert not re.search(r"warning|\(C75\d\d\)", log), log
        if source.entry.endswith("_gemm"):
            product = ptx
    assert re.search(MMA_OF_FAMILY[kernel.name.split("_")[0]], product)


@pytest.mark.parametrize("target", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_the_quantizer_and_the_routing_kernels_build(target):
    for source in {one.source for program in example_programs(target) for one in program.launches}:
        ptx, log, cubin = compile_source(source, target.capability)
        assert " 0 bytes stack frame, 0 bytes spill stores" in log
        assert b"__cuda_syscall" not in cubin
        assert not re.search(r"div\.(approx|full)", ptx)
