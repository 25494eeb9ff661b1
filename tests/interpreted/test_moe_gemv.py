"""An MoE layer's two GEMV launches, interpreted."""

import pytest
import torch

from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import NVFP4Tensor, tensors_of
from hybrid_fp4.ptx_kernels.moe_gemv.checking import CASES, Case, first_mismatch
from hybrid_fp4.ptx_kernels.moe_gemv.kernel import KERNEL
from tests.ptxsim import EARLY, LATE, Device, Fault, shuffled
from tests.support.interpreter import start_ptx, unedited
from tests.support.ptx_edits import drop

SMALL = Case(1, 3, (288, 32, 9))


def run(arch, sms, case, schedule=LATE, edit=unedited, change=lambda operands: None):
    target, device = ARCHITECTURES[arch]._replace(sms=sms), Device(schedule)
    operands = case.operands(torch.device("cpu"))
    change(operands)
    outs = {half.out.data_ptr() for half in operands[:2]}
    scales = [scale for half in operands.input_scales for scale in half]
    values = (*operands.gate_up, *operands.down, operands.router_weights, *scales)
    parts = (tensors_of(v) if isinstance(v, NVFP4Tensor) else [v] for v in values if v is not None)
    for address, tensor in {t.data_ptr(): t for part in parts for t in part}.items():
        device.map(hex(address), tensor, initialized=address not in outs)
    for launch in KERNEL.program(case.problem, operands.routing, target).launches:
        start_ptx(device, launch, operands.words(), target.capability, edit)
    assert first_mismatch(case.problem, operands) is None
    return operands


def narrow(case):
    """Fewer picks and columns take less time, and need no other binary."""
    hidden, inner, width = case.widths
    return case._replace(top_k=min(case.top_k, 3), widths=(hidden % 1024, inner % 128, width % 128))


@pytest.mark.parametrize(
    ("arch", "sms", "case", "schedule"),
    [
        ("sm_90", 132, narrow(CASES[0]), LATE),
        ("sm_80", 8, narrow(CASES[1]), shuffled(1)),
        ("sm_120", 5, narrow(CASES[2]), EARLY),
        ("sm_100", 132, narrow(CASES[3]), shuffled(2)),
        ("sm_89", 132, Case(1, 1, (4640, 32, 8), "fp32"), LATE),
    ],
    ids=str,
)
def test_the_result_is_right(arch, sms, case, schedule):
    run(arch, sms, case, schedule)


@pytest.mark.full_only
@pytest.mark.parametrize("sms", [24, 48, 132])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_self_checks_cases(case, sms):
    run("sm_121", sms, case)


def test_a_pick_past_32_bits_names_no_expert():
    def change(operands):
        operands.gate_up.offsets[0] = torch.tensor([2**32 + 1, -(2**32), 2**31])

    assert not run("sm_90", 132, SMALL, change=change).down.out.any()


def test_a_wrong_element_is_found():
    operands = run("sm_90", 132, SMALL)
    operands.down.out[0, 8] *= 1.02
    assert "1 of 9 elements of output 1" in first_mismatch(SMALL.problem, operands)


@pytest.mark.parametrize("instruction", ["griddepcontrol.wait", "bar.sync"])
def test_a_missing_wait_is_reported(instruction):
    with pytest.raises(Fault):
        run("sm_90", 132, SMALL, edit=drop(instruction))
