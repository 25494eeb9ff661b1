"""A few kernels of each PTX family build. `scripts/test` runs this with CUDA 12.9 too."""

import pytest
from cuda import bindings

from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.base import build_program
from hybrid_fp4.ptx_kernels.examples import example_programs
from hybrid_fp4.ptx_kernels.runtime.compiler import nvrtc_version
from tests.support.sass import assert_cache_hints_are_legal

_PER_FAMILY = 4


def samples():
    """Kernels from all over each family's list, with the targets and the cases in turn."""
    for family in (family for family in registry.FAMILIES if family.backend == "ptx"):
        targets = [t for t in ARCHITECTURES.values() if t.capability in family.capabilities]
        if nvrtc_version() < (13, 0):
            targets = [target for target in targets if target.capability != 110]  # New in CUDA 13.
        turns = max(_PER_FAMILY, len(targets))
        for turn in range(turns):
            kernel = family.kernels[turn * (len(family.kernels) - 1) // (turns - 1)]
            target = targets[turn % len(targets)]
            if cases := list(cases_for(kernel, target)):
                problem = cases[turn % len(cases)].problem
                yield pytest.param(kernel, problem, target, id=f"{target.arch}-{kernel.name}")


def test_nvrtc_is_of_the_same_cuda_as_the_bindings():
    assert str(nvrtc_version()[0]) == bindings.__version__.split(".")[0]


@pytest.mark.parametrize(("kernel", "problem", "target"), list(samples()))
def test_a_gemm(kernel, problem, target):
    for binary in kernel.build(problem, target):
        assert binary.cubin.startswith(b"\x7fELF")
        assert_cache_hints_are_legal(binary.ptx, binary.cubin)


def test_the_kernels_outside_the_families():
    target = ARCHITECTURES["sm_90"]
    by_file = {program.launches[0].source.file: program for program in example_programs(target)}
    for program in by_file.values():
        binaries = build_program(program, target)
        assert all(binary.cubin.startswith(b"\x7fELF") for binary in binaries)
