"""Runners for a problem with `quantizes_out`. They take one `QuantizingOperands`.

The kernel that suits the GEMM quantizes in its epilogue if it can. Otherwise the quantizer follows
it. The bits are the same either way.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hybrid_fp4.core.kernel import Kernel, Runner
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import Target
from hybrid_fp4.dispatch import helper_kernels
from hybrid_fp4.ptx_kernels.base import PtxKernel
from hybrid_fp4.ptx_kernels.nvfp4_output.operands import QuantizingOperands


def as_run_by(kernel: Kernel, problem: Problem, target: Target) -> Problem:
    """The problem that the kernel is compiled for."""
    if problem.quantizes_out and isinstance(kernel, PtxKernel):
        return problem if kernel.can_quantize_out(problem, target) else problem.unquantized()
    return problem.unquantized()


def load(kernel: Kernel, problem: Problem, target: Target, device: torch.device) -> Runner:
    """As `kernel.load`, for any problem."""
    own = as_run_by(kernel, problem, target)
    runner = kernel.load(own, target, device)
    return runner if own == problem else followed_by_quantizer(runner)


def followed_by_quantizer(runner: Runner) -> Runner:
    def run(groups: Sequence[Any]) -> None:
        operands: QuantizingOperands = groups[0]
        runner((operands.gemm,))
        helper_kernels.quantize_shared(operands.gemm.out, operands.input_scales, operands.result)

    return run
