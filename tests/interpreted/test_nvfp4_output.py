"""A GEMM that quantizes its own output gives the bits of the quantizer after the same GEMM."""

import pytest

from hybrid_fp4.core.checking.cases import experts, gathered_and_copied
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import tensors_of
from hybrid_fp4.dispatch import registry
from hybrid_fp4.ptx_kernels.nvfp4_output import checking
from tests.support.gemm_checks import assert_right
from tests.support.helpers import assert_same_values
from tests.support.interpreter import device_for, run


def builds(names):
    for arch in ("sm_90", "sm_100"):
        target = ARCHITECTURES[arch]._replace(sms=8)
        for kernel in registry.kernels_for("ptx", target):
            for index, case in enumerate(checking.cases_for(kernel, target)):
                marks = [pytest.mark.full_only] * ((kernel.name, index) not in names)
                if arch == "sm_100" or not marks:
                    yield pytest.param(
                        kernel, case, target, id=f"{kernel.name}-{index}", marks=marks
                    )


_SAMPLE = {
    ("tcgen05_32x128_swap_k2", 0),
    ("tcgen05_64x128_swap", 1),
    ("tcgen05_128x128", 1),
    ("tcgen05_256x128_pair", 0),
    ("wgmma_192x128", 0),
    ("wgmma_80x192", 1),
}


@pytest.mark.parametrize(("kernel", "case", "target"), list(builds(_SAMPLE)))
def test_the_output_has_the_quantizers_bits(kernel, case, target):
    (group,) = case.operands()
    run(device_for(kernel), kernel, case.problem.unquantized(), target, [group])
    assert_right(case.problem, [group])
    assert_quantizers_bits(device_for(kernel), kernel, case.problem, target, group)


def test_a_gathering_kernel_whose_ctas_take_several_tiles():
    target = ARCHITECTURES["sm_90"]._replace(sms=2)
    kernel = registry.kernels_by_name(target)["wgmma_64x128"]
    case = experts(100, 80, 256, (0, 3, 3, 90), gate="silu", a_picks=8)
    group, _ = gathered_and_copied(case)
    run(device_for(kernel), kernel, case.problem, target, [group])
    device = device_for(kernel)
    assert_quantizers_bits(device, kernel, case.problem._replace(quantizes_out=True), target, group)


def assert_quantizers_bits(device, kernel, problem, target, group):
    operands = checking.operands_after(group)
    device.map("input scales", *operands.input_scales)
    for index, part in enumerate(tensors_of(operands.result)):
        device.map(f"result {index}", part, initialized=False)
    run(device, kernel, problem, target, [group], words_of=[operands])
    assert_same_values(operands.result, quantizer.quantize_shared(group.out, operands.input_scales))
