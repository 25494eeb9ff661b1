"""The Triton kernels build for each kind of target, with the intended MMA."""

import re

import pytest

from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.plan import choose
from hybrid_fp4.triton_kernels.dequantize import kernel as dequantize
from hybrid_fp4.triton_kernels.scaled import kernel as scaled
from hybrid_fp4.triton_kernels.sliced import kernel as sliced
from hybrid_fp4.triton_kernels.versions import can_use_tma
from tests.support.sample import TWINS, sampled_builds, targets_of, with_twins_left_to_full

KERNELS = dequantize.KERNELS + scaled.KERNELS
TARGETS = {target.arch: target for target in targets_of(dequantize.FAMILY)}


def every_build():
    """The cases rotate, so that each meets every kernel family and every target."""
    for shift, target in enumerate(TARGETS.values()):
        for index, kernel in list(enumerate(KERNELS))[:: 4 if target.capability in TWINS else 1]:
            if cases := list(cases_for(kernel, target)):
                problem = cases[(index + shift) % len(cases)].problem
                yield pytest.param(kernel, problem, target, id=f"{target.arch}-{kernel.name}")


def wanted_mma(kernel, target):
    if kernel in scaled.KERNELS:
        return r"tcgen05\.mma\S*mxf4nvf4" if target.has_tensor_memory else r"mma\.sync\S*mxf4nvf4"
    if target.has_tensor_memory:
        return r"tcgen05\.mma\S*kind::f16"
    return r"wgmma\.mma_async" if target.capability == 90 else r"mma\.sync\.aligned\.m16n8k16"


def assert_loads(binary, target):
    # Triton answers a tile that overflows tensor memory with a trap.
    assert "trap;" not in binary.ptx
    assert binary.smem_bytes <= target.smem_bytes
    # Such an import makes the driver reserve a stack for every thread that the GPU can hold.
    assert b"__cuda_syscall" not in binary.cubin


def assert_builds(kernel, problem, target):
    launches = kernel.program(problem, target).launches
    # Each slice has a launch of its own, but they all run one binary.
    (gemm,) = {
        launch.build(target.capability) for launch in launches if "gemm" in launch.function.__name__
    }
    if kernel in sliced.KERNELS:
        assert has_fp8_mma(gemm) == kernel.rounds_to_fp8
        assert ("cp.async.bulk.tensor" in gemm.ptx) == can_use_tma(target)
    else:
        assert re.search(wanted_mma(kernel, target), gemm.ptx)
    assert_loads(gemm, target)


@pytest.mark.parametrize("build", sampled_builds("triton"), ids=str)
def test_the_sample_builds(build):
    assert_builds(build.kernel, build.case.problem, build.target)


@pytest.mark.full_only
@pytest.mark.parametrize(("kernel", "problem", "target"), list(every_build()))
def test_gemm(kernel, problem, target):
    assert_builds(kernel, problem, target)


@pytest.mark.parametrize("target", with_twins_left_to_full(TARGETS.values()))
def test_the_launches_around_a_gemm(target):
    problem = parse_shape("[3,70]x80x352", "bf16" if target.has_fp4_cores else "fp4")
    kernel = next(kernel for kernel in KERNELS if kernel.split_k > 1)
    names = [binary.name.split("-")[0] for binary in kernel.build(problem, target)]
    assert names == ["upload", "expand", "dequantize_gemm", "add_partials"]


@pytest.mark.full_only
@pytest.mark.parametrize("turn", range(len(TARGETS)), ids=TARGETS)
def test_sliced_gemm(turn):
    """The large exact tile, and one of the others in turn."""
    target = list(TARGETS.values())[turn]
    shape = ("4096x4096x4096", "dual_gemm 4096x4096x4096", "4096x512x4112 E=8")[turn % 3]
    problem = parse_shape(shape, "bf16")._replace(allow_fp8=True)
    first, *others = (kernel for kernel in sliced.KERNELS if not kernel.declines(problem, target))
    for kernel in [first] * (target.capability not in TWINS) + [others[turn % len(others)]]:
        assert_builds(kernel, problem, target)


def has_fp8_mma(binary):
    return bool(re.search(r"mma\S*(\.e4m3\.e4m3|kind::f8f6f4)", binary.ptx))


@pytest.mark.parametrize("arch", [arch for arch in TARGETS if TARGETS[arch].capability > 103])
@pytest.mark.parametrize("tokens", [128, 2048])
def test_what_auto_picks_loads_and_rounds_only_for_an_fp8_mma(arch, tokens):
    problem, target = parse_shape(f"{tokens}x4096x4096", "bf16"), TARGETS[arch]
    problem = problem._replace(allow_fp8=True)
    kernel = choose(problem, target, "auto").kernel
    binaries = kernel.build(problem, target)
    for binary in binaries:
        assert_loads(binary, target)
    assert any(map(has_fp8_mma, binaries)) == kernel.rounds_to_fp8


@pytest.mark.parametrize("shape", ["8192x128256x8192", "grouped_dual_gemm 8192x14336x4096 E=8"])
@pytest.mark.parametrize("kernel", sliced.KERNELS, ids=lambda kernel: kernel.name)
def test_slices_bound_the_scratch_memory(kernel, shape):
    problem = parse_shape(shape)._replace(allow_fp8=True)
    program = kernel.program(problem, ARCHITECTURES["sm_90"])
    assert program.scratch_bytes < 2 * problem.activation_values + (256 << 20)


@pytest.mark.parametrize("arch", ["sm_100", "sm_120"])
def test_the_self_check_runs_the_main_loops_of_real_shapes(arch):
    def main_loop(kernel, problem):
        gemm = kernel.program(problem, target).launches[0]
        return tuple(descriptor is None for descriptor in gemm.descriptors)

    target = ARCHITECTURES[arch]
    shapes = "64x768x2048", "dual_gemm 64x768x2048", "grouped_dual_gemm 64x768x2048 E=8"
    for kernel in scaled.KERNELS:
        problems = [case.problem for case in cases_for(kernel, target)]
        checked = {main_loop(kernel, problem) for problem in problems if problem.form != "list"}
        assert checked >= {main_loop(kernel, parse_shape(shape, "fp4")) for shape in shapes}
