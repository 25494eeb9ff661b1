"""The Triton decode kernels, on the CPU.

Triton picks its interpreter at import, so the checks run in a child process. The interpreter has
no bf16 arithmetic and no inline assembly; only the GPU tests reach those paths.
"""

import pytest
import torch
import triton

from hybrid_fp4.core.cases import Case, run_case
from hybrid_fp4.core.problem import Problem
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.triton_kernels.kernels import KERNELS
from tests.helpers import run_python

pytestmark = pytest.mark.skipif(
    triton.__version__.startswith("3.6"), reason="its interpreter cannot loop to a run-time bound"
)

TARGET = ARCHITECTURES["sm_90"]
CASES = (
    Case(Problem("dense", ((19, 70, 304),), 2, None, "fp4", "fp16", a_row_gap=3)),
    Case(Problem("list", ((1, 8, 16), (20, 67, 176), *[(2, 8, 32)] * 7), 1, None, "fp4", "fp32")),
    Case(Problem("experts", ((21, 40, 256),), 4, "silu", "fp4", "fp32"), (0, 2, 1, 19)),
    Case(Problem("experts", ((9, 8, 48),), 2, None, "fp16", "fp16"), (-1, 99)),
    Case(Problem("dense", ((150, 16, 32),), 1, "gelu", "fp16", "fp32")),
    Case(Problem("dense", ((3, 70, 160),), 1, "gelu_tanh", "fp4", "fp32")),
    Case(Problem("dense", ((3, 8, 128),), 1, "relu", "fp4", "fp16")),
)


def check_products():
    """Every kernel runs a case, and every case runs with and without a split."""
    for is_split in (False, True):
        kernels = [k for k in KERNELS if k.decodes and (k.split > 1) == is_split]
        for index in range(max(len(kernels), len(CASES))):
            kernel, case = kernels[index % len(kernels)], CASES[index % len(CASES)]
            assert run_case(kernel, case, TARGET, torch.device("cpu")) is None, (kernel, case)


def test_interpreted():
    script = f"import {__name__} as tests; tests.check_products(); print('right')"
    assert run_python("-W", "ignore", "-c", script, TRITON_INTERPRET=1) == "right\n"
