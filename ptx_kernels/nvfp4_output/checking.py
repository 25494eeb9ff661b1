"""Holds a kernel's NVFP4 output against the floats that the same kernel writes otherwise."""

from collections.abc import Callable
from typing import Any

import torch

from hybrid_fp4.core.checking.cases import Case, dense, experts
from hybrid_fp4.core.formats import BLOCK, E4M3_NAN_BYTE
from hybrid_fp4.core.kernel import Kernel
from hybrid_fp4.core.operands import Operands
from hybrid_fp4.core.reference.quantizer import quantize
from hybrid_fp4.core.target import Target
from hybrid_fp4.core.tensor import NVFP4Tensor, uninitialized
from hybrid_fp4.ptx_kernels.base import PtxKernel
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import QuantizingOperands

# The tokens span two atoms, and N ends inside one. Some rows belong to no expert.
CASES = (
    dense(133, 208, 288, gate="silu", bias=True, a_row_scales=True),
    experts(150, 144, 160, (0, 1, 1, 141), activation="relu2", out_format="fp16"),
)
# Rounding moves a value by at most a sixth of its block's amax, and the scale's rounding adds some.
_MOST_ROUNDING = 0.2


def cases_for(kernel: Kernel, target: Target) -> list[Case]:
    """The cases in which this kernel can write NVFP4, with `quantizes_out` set."""
    if not isinstance(kernel, PtxKernel):
        return []
    options: dict[str, Any] = {"allow_fp8": kernel.rounds_to_fp8, "quantizes_out": True}
    cases = (case._replace(problem=case.problem._replace(**options)) for case in CASES)
    able = (case for case in cases if kernel.declines(case.problem, target) is None)
    return [case for case in able if kernel.can_quantize_out(case.problem, target)]


def operands_after(finished: Operands) -> QuantizingOperands:
    """For the same GEMM again. The result holds NaN, and its global scale will clip nothing."""
    out = finished.out
    fitting = quantize(out.cpu(), None).global_scale.to(out.device)
    result = uninitialized(out, None)
    result.data.fill_(0xFF)
    result.scales.view(torch.uint8).fill_(E4M3_NAN_BYTE)
    result.global_scale.fill_(torch.nan)
    return QuantizingOperands(finished, result, [torch.stack([fitting / 2, fitting])])


def find_fault(kernel: Kernel, target: Target, device: torch.device) -> str | None:
    """Allows for rounding, and does not ask for equal bits. The compiler may fuse a multiply and an
    add in only one of the two binaries, which must not fail a sound kernel."""
    for case in cases_for(kernel, target):
        (group,) = case.operands(device)
        kernel.load(case.problem.unquantized(), target, device)([group])
        operands = operands_after(group)
        run: Callable[[list[Any]], None] = kernel.load(case.problem, target, device)
        run([operands])
        if wrong := _count_far_off(operands.result, group.out):
            return f"{case.problem}: {wrong} values of the NVFP4 output are wrong"
    return None


def _count_far_off(result: NVFP4Tensor, floats: torch.Tensor) -> int:
    found, wanted = (
        values.unflatten(-1, (-1, BLOCK))
        for values in (result.dequantize(torch.float32), floats.float())
    )
    least_block_scale = result.global_scale * 2.0**-9
    allowed = _MOST_ROUNDING * wanted.abs().amax(-1, keepdim=True) + 6 * least_block_scale
    return int((~((found - wanted).abs() <= allowed)).sum())
