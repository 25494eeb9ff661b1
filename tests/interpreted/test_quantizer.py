"""The GPU quantizer, as it is compiled for the oldest, the measured and the newest GPUs."""

import pytest
import torch

from hybrid_fp4.core.formats import FLOAT_DTYPES, FLOAT_NAMES
from hybrid_fp4.core.operands import words_of
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import tensors_of, uninitialized
from hybrid_fp4.ptx_kernels.quantizer import describe, describe_rows
from tests.ptxsim import Device
from tests.support.helpers import assert_same_bits, awkward_floats
from tests.support.interpreter import aligned_bytes, start_ptx


@pytest.mark.parametrize(
    ("arch", "x_format", "shape", "global_scale"),
    [
        ("sm_100", "bf16", (2, 130, 272), None),
        ("sm_100", "fp16", (2, 5, 48), [0.0123, 1e-40]),
        ("sm_90", "fp32", (70, 80), 0.0123),
        ("sm_80", "fp16", (33, 16), None),
        ("sm_120", "bf16", (3, 64), 0.0),
        ("sm_90", "bf16", (5, 4, 48), [-0.01, -1e-40, -0.0, torch.nan, torch.inf]),
    ],
)
def test_it_gives_the_references_bits(arch, x_format, shape, global_scale):
    x = awkward_floats(shape, FLOAT_DTYPES[x_format])
    scale = None if global_scale is None else torch.tensor(global_scale)
    assert_gives_the_references_bits(ARCHITECTURES[arch], x, scale, per_row=False)


@pytest.mark.parametrize(
    ("arch", "x_format", "shape", "given"),
    [
        ("sm_90", "bf16", (2, 3, 1104), False),
        ("sm_100", "fp16", (130, 48), False),
        ("sm_80", "fp32", (3, 2192), False),
        ("sm_120", "bf16", (2, 4, 2192), True),
    ],
)
def test_with_a_global_scale_per_row(arch, x_format, shape, given, monkeypatch):
    # The longest rows then take two chunks, as they would from K = 32,784 on.
    monkeypatch.setattr("hybrid_fp4.ptx_kernels.quantizer._ROW_THREADS", 64)
    x = awkward_floats(shape, FLOAT_DTYPES[x_format])
    x[..., 1, :] = 0
    x[..., 0, -3], x[..., 2, 5] = 6e4, -5e4
    strided = torch.tensor([[0.5, 1e-40, -0.01, 3.0], [0.0, 0.0123, torch.nan, 70]]).T.contiguous()
    scale = strided.T.unsqueeze(-1) if given else None
    assert_gives_the_references_bits(ARCHITECTURES[arch]._replace(sms=4), x, scale, per_row=True)


def assert_gives_the_references_bits(target, x, scale, per_row):
    arguments = FLOAT_NAMES[x.dtype], x.shape, scale is None, target
    program = describe_rows(*arguments) if per_row else describe(*arguments)
    result, scratch = uninitialized(x, scale, per_row), aligned_bytes(program.scratch_bytes)
    device = Device()
    device.map("x", x)
    for index, tensor in enumerate((scratch, *tensors_of(result))):
        if tensor is not scale:
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        device.map(f"buffer {index}", tensor, initialized=tensor is scale)
    for launch in program.launches:
        words = [scratch.data_ptr(), x.data_ptr(), *words_of(result)]
        start_ptx(device, launch, words, target.capability)
    assert_same_bits(result, quantizer.quantize(x, scale, per_row))
