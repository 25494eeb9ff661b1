"""The GPU quantizer, as it is compiled for the oldest, the measured and the newest GPUs."""

import pytest
import torch

from hybrid_fp4.core.formats import FLOAT_DTYPES, FLOAT_NAMES
from hybrid_fp4.core.operands import words_of
from hybrid_fp4.core.reference import quantizer
from hybrid_fp4.core.target import ARCHITECTURES
from hybrid_fp4.core.tensor import tensors_of, uninitialized
from hybrid_fp4.ptx_kernels.quantizer import describe, describe_rows, input_scale_words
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


@pytest.mark.parametrize(
    ("arch", "counts", "largest_at"),
    [("sm_90", (1, 1), 1), ("sm_80", (300,), 299), ("sm_100", (40, 3), 35)],
)
def test_with_the_largest_of_the_input_scales(arch, counts, largest_at):
    x, scales = awkward_floats((5, 48), torch.bfloat16), torch.rand(sum(counts)) / 100
    scales[0], scales[largest_at] = -0.0, 0.0123
    program = describe("bf16", x.shape, "shared", ARCHITECTURES[arch])
    result = run(
        program, ARCHITECTURES[arch], x, uninitialized(x, None), None, scales.split(counts)
    )
    assert_same_bits(result, quantizer.quantize(x, torch.tensor(0.0123)))


def test_a_negative_input_scale_gives_nan():
    x, scale, target = torch.ones(2, 16).half(), torch.tensor(-0.5), ARCHITECTURES["sm_80"]
    program = describe("fp16", x.shape, "shared", target)
    assert run(program, target, x, uninitialized(x, None), None, [scale]).dequantize().isnan().all()


def assert_gives_the_references_bits(target, x, scale, per_row):
    arguments = FLOAT_NAMES[x.dtype], x.shape, "dynamic" if scale is None else "given", target
    program = describe_rows(*arguments) if per_row else describe(*arguments)
    result = run(program, target, x, uninitialized(x, scale, per_row), scale)
    assert_same_bits(result, quantizer.quantize(x, scale, per_row))


def run(program, target, x, result, given_scale, input_scales=()):
    scratch, device = aligned_bytes(program.scratch_bytes), Device()
    input_scales = [scales.clone() for scales in input_scales]
    for index, tensor in enumerate((x, *input_scales)):
        device.map(f"input {index}", tensor)
    for index, tensor in enumerate((scratch, *tensors_of(result))):
        if tensor is not given_scale:
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        device.map(f"buffer {index}", tensor, initialized=tensor is given_scale)
    words = [scratch.data_ptr(), x.data_ptr(), *words_of(result), *input_scale_words(input_scales)]
    for launch in program.launches:
        start_ptx(device, launch, words, target.capability)
    return result
