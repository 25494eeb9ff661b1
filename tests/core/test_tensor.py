"""The scale layout and `NVFP4Tensor`."""

import io

import pytest
import torch
from safetensors.torch import load_file

import hybrid_fp4 as fp4
from hybrid_fp4.core import tensor
from tests.support.helpers import CODE_VALUES, ROOT, assert_same_bits, bits, from_codes

VECTORS = load_file(ROOT / "tests/data/quantized.safetensors")


@pytest.mark.parametrize("case", ["bf16", "fp16_small", "fp32_wide_range", "ties"])
def test_layout_matches_torchao(case):
    scales, blocked = VECTORS[f"{case}.scales"], VECTORS[f"{case}.blocked"]
    assert torch.equal(bits(fp4.to_blocked(scales)), bits(blocked))
    assert torch.equal(bits(fp4.from_blocked(blocked, *scales.shape)), bits(scales))


@pytest.mark.parametrize(("rows", "cols"), [(1, 1), (128, 4), (144, 3), (300, 29)])
def test_layout_follows_the_formula_for_each_matrix(rows, cols):
    scales = torch.randint(1, 127, (2, rows, cols), dtype=torch.uint8)
    blocked = fp4.to_blocked(scales)
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    at = (r // 128 * -(-cols // 4) + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    assert torch.equal(blocked[:, at], scales)
    assert blocked.count_nonzero() == scales.numel()
    assert torch.equal(fp4.from_blocked(blocked, rows, cols), scales)


def test_codes_decode_low_nibble_first():
    values = from_codes([[*range(16)]], 0x40, 0.25).dequantize()
    assert torch.equal(bits(values), bits(torch.tensor(CODE_VALUES) * 2 * 0.25))


def test_dequantize_in_slices(monkeypatch):
    weight = fp4.quantize(torch.randn(2, 300, 48))
    whole = weight.dequantize()
    monkeypatch.setattr(tensor, "_SLICE_VALUES", 1)
    assert torch.equal(weight.dequantize(), whole)
    assert torch.equal(weight.dequantize(torch.bfloat16), whole.bfloat16())


def test_from_blocked_copies_nothing():
    source = fp4.quantize(torch.randn(2, 130, 64))
    data, scales = source.data.view(torch.float4_e2m1fn_x2), source.scales.view(2, 256, 4)
    wrapped = fp4.NVFP4Tensor.from_blocked(data, scales, source.global_scale.view(2, 1, 1))
    assert wrapped.shape == (2, 130, 64)
    assert (wrapped.data.dtype, wrapped.scales.dtype) == (torch.uint8, torch.float8_e4m3fn)
    for name in ("data", "scales", "global_scale"):
        assert getattr(wrapped, name).data_ptr() == getattr(source, name).data_ptr()


def test_the_two_constructors_read_one_shape_differently():
    data = torch.full((128, 32), 0x22, dtype=torch.uint8)
    scales = torch.randint(0x30, 0x40, (128, 4), dtype=torch.uint8).view(torch.float8_e4m3fn)
    rowmajor = fp4.NVFP4Tensor.from_rowmajor(data, scales).dequantize()[:, ::16]
    blocked = fp4.NVFP4Tensor.from_blocked(data, scales).dequantize()[:, ::16]
    assert torch.equal(rowmajor, scales.float())
    assert torch.equal(blocked[32], scales[1].float())


def test_to_keeps_the_bits():
    weight = fp4.quantize(torch.randn(5, 32))
    assert_same_bits(weight.to("cpu"), weight)
    assert weight.to("meta").global_scale.is_meta


@pytest.mark.parametrize("stack", [(), (2,)])
def test_concat_keeps_each_parts_values(device, stack):
    x = torch.randn(*stack, 200, 48, device=device)
    parts = [
        fp4.quantize(x[..., :130, :] * 100),
        fp4.quantize(x[..., :0, :]),
        fp4.quantize(x[..., 130:135, :], per_row=True),
        fp4.quantize(x[..., 135:, :], 0.01),
    ]
    joined = fp4.concat(parts)
    assert joined.global_scale.shape == (*stack, 200, 1)
    assert torch.equal(joined.dequantize(), torch.cat([part.dequantize() for part in parts], -2))
    torch.save(joined, saved := io.BytesIO())
    assert_same_bits(torch.load(io.BytesIO(saved.getvalue()), weights_only=False).to("cpu"), joined)
    cut = tensor.take(joined, slice(100, 140), slice(16, 48))
    assert torch.equal(cut.dequantize(), joined.dequantize()[..., 100:140, 16:])
