"""Every Triton configuration builds for each kind of target, with the MMA that is meant."""

import re

import pytest

from hybrid_fp4.bench.suites import parse_shape
from hybrid_fp4.core.checking.cases import cases_for
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch.plan import choose
from hybrid_fp4.triton_kernels.dequantize import kernel as dequantize
from hybrid_fp4.triton_kernels.scaled import kernel as scaled
from hybrid_fp4.triton_kernels.sliced import kernel as sliced
from hybrid_fp4.triton_kernels.versions import can_use_tma, installed_release

KERNELS = dequantize.KERNELS + scaled.KERNELS
# Triton 3.6 brings a ptxas that does not know sm_110.
TARGETS = {
    arch: target
    for arch, target in ARCHITECTURES.items()
    if arch != "sm_110" or installed_release() >= (3, 7)
}
# These get the code of sm_86, sm_100 and sm_120, so a sample of the kernels will do.
TWINS = (89, 103, 110, 121)


def builds():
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


@pytest.mark.parametrize(("kernel", "problem", "target"), list(builds()))
def test_product(kernel, problem, target):
    launches = kernel.program(problem, target).launches
    (launch,) = (one for one in launches if "gemm" in one.function.__name__)
    product = launch.build(target.capability)
    assert re.search(wanted_mma(kernel, target), product.ptx)
    assert_loads(product, target)


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_the_launches_around_a_product(target):
    problem = parse_shape("[3,70]x80x352", "bf16" if target.has_fp4_cores else "fp4")
    kernel = next(kernel for kernel in KERNELS if kernel.split_k > 1)
    names = [binary.name.split("-")[0] for binary in kernel.build(problem, target)]
    assert names == ["upload", "expand", "dequantize_gemm", "add_partials"]


@pytest.mark.parametrize("turn", range(len(TARGETS)), ids=TARGETS)
def test_sliced_product(turn):
    """The large exact tile, and one of the others in turn."""
    target = list(TARGETS.values())[turn]
    shape = ("4096x4096x4096", "dual_gemm 4096x4096x4096", "4096x512x4112 E=8")[turn % 3]
    problem = parse_shape(shape, "bf16")._replace(allow_fp8=True)
    first, *others = (kernel for kernel in sliced.KERNELS if not kernel.declines(problem, target))
    for kernel in [first] * (target.capability not in TWINS) + [others[turn % len(others)]]:
        product = kernel.program(problem, target).launches[-1].build(target.capability)
        assert has_fp8_mma(product) == kernel.rounds_to_fp8
        assert ("cp.async.bulk.tensor" in product.ptx) == can_use_tma(target)
        assert_loads(product, target)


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
        product = kernel.program(problem, target).launches[0]
        return tuple(descriptor is None for descriptor in product.descriptors)

    target = ARCHITECTURES[arch]
    shapes = "64x768x2048", "dual_gemm 64x768x2048", "grouped_dual_gemm 64x768x2048 E=8"
    for kernel in scaled.KERNELS:
        problems = [case.problem for case in cases_for(kernel, target)]
        checked = {main_loop(kernel, problem) for problem in problems if problem.form != "list"}
        assert checked >= {main_loop(kernel, parse_shape(shape, "fp4")) for shape in shapes}
