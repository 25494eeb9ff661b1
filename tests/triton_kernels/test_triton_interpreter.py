"""The dequantizing Triton kernels, on the CPU.

Triton picks its interpreter at import, so the checks run in a child process. The interpreter has
no bf16 arithmetic and no inline assembly; only the GPU tests reach those paths.
"""

import pytest
import torch
import triton

from hybrid_fp4.core.checking.cases import dense, experts, listed, run_case
from hybrid_fp4.core.epilogue import ClampedSwiGLU
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.triton_kernels.dequantize.kernel import KERNELS
from tests.support.helpers import run_python

pytestmark = pytest.mark.skipif(
    triton.__version__.startswith("3.6"), reason="its interpreter cannot loop to a run-time bound"
)

TARGET = ARCHITECTURES["sm_90"]
PER_ROW = {"a_row_scales": True, "b_row_scales": True}
CASES = (
    dense(19, 70, 304, 2, bias=True, out_format="fp16", a_row_gap=3, **PER_ROW),
    listed((1, 8, 16), (20, 67, 176), *[(2, 8, 32)] * 7, out_format="fp32"),
    listed((3, 9, 32), (17, 8, 16), activation="silu", bias=True, out_format="fp32", **PER_ROW),
    experts(21, 40, 256, (0, 2, 1, 19), gate="silu", out_format="fp32"),
    experts(
        21, 40, 32, (2, 19), gate=ClampedSwiGLU(1, 2, -3), bias=True, out_format="fp16", **PER_ROW
    ),
    experts(9, 8, 48, (-1, 99), a_format="fp16", out_format="fp16"),
    experts(9, 8, 48, (3, 7), activation="relu2", bias=True, out_format="fp32"),
    dense(150, 16, 32, gate="gelu", a_format="fp16", out_format="fp32"),
    dense(3, 70, 160, 2, gate="gelu_tanh", bias=True, out_format="fp32"),
    dense(3, 8, 128, gate="relu", out_format="fp16"),
)


def check_products():
    """Every kernel runs a case, and every case runs with and without a split."""
    for is_split in (False, True):
        kernels = [kernel for kernel in KERNELS if (kernel.split_k > 1) == is_split]
        for index in range(max(len(kernels), len(CASES))):
            kernel, case = kernels[index % len(kernels)], CASES[index % len(CASES)]
            assert run_case(kernel, case, TARGET, torch.device("cpu")) is None, (kernel, case)


def test_interpreted():
    script = f"import {__name__} as tests; tests.check_products(); print('right')"
    assert run_python("-W", "ignore", "-c", script, TRITON_INTERPRET=1) == "right\n"
