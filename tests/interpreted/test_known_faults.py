"""The tests of edge values and awkward inputs again, through the public API on an interpreted B200.

NVFP4 activations reach the tcgen05 kernels. The rest reaches Triton's kernels for sm_100.
"""

# ruff: noqa: F401

import functools

import pytest
import torch

from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.dispatch import runners
from hybrid_fp4.dispatch.plan import Choice, choose
from tests.api.test_edge_values import (
    test_a_nan_weight_scale_spoils_its_own_column_only,
    test_a_non_finite_value_spoils_its_own_row_only,
    test_bf16_keeps_its_range,
    test_every_activation_is_exact,
    test_every_weight_is_exact,
    test_gate_and_up_keep_their_own_global_scales,
    test_padding_does_not_leak,
    test_the_ends_of_the_documented_range,
    test_the_global_scale_comes_before_rounding,
    test_tiny_global_scales_do_not_vanish_together,
)
from tests.api.test_gemm import (
    test_a_stack_shares_one_global_scale_and_one_bias,
    test_an_empty_experts_weights_do_not_matter,
    test_empty_dimensions,
    test_offsets,
    test_outputs_may_be_columns_of_one_buffer,
    test_shapes,
    test_strided_and_misaligned_nvfp4_tensors,
    test_strided_and_misaligned_outputs,
)
from tests.support.helpers import Backend
from tests.support.interpreter import device_for, run

SMALL_B200 = ARCHITECTURES["sm_100"]._replace(sms=4)


class Interpreted:
    backend = "interpreted"

    def __init__(self, kernel):
        self.kernel = kernel

    def load(self, problem, target, device):
        return functools.partial(run, device_for(self.kernel), self.kernel, problem, SMALL_B200)


@pytest.fixture
def backend(monkeypatch):
    def choices(problem, target, name):
        kernel = choose(problem, SMALL_B200, "auto").kernel
        aligned = all(k % 32 == 0 for _, _, k in problem.shapes)
        assert ("tcgen05" in kernel.name) == (aligned and problem.a_format == "fp4")
        yield Choice(Interpreted(kernel), "")

    monkeypatch.setattr(runners, "choices", choices)
    monkeypatch.setattr(runners, "_loaded", runners.Memo(capacity=0))
    monkeypatch.setattr(runners._loaded, "store", lambda key, runner, size: runner)
    return Backend("auto", torch.device("cpu"))
