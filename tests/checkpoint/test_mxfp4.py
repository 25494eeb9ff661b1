"""The conversion from MXFP4 is exact within 17 exponents, and bounded beyond them."""

import pytest
import torch

from hybrid_fp4.checkpoint import mxfp4, nvfp4
from hybrid_fp4.nn.state_dict.modelopt import BLOCK_SCALES, CODES
from tests.support.mxfp4 import decoded, random_mxfp4


def converted(codes, exponents):
    matrix = mxfp4.as_nvfp4({CODES: codes, BLOCK_SCALES: exponents}, {})
    return nvfp4.join([matrix], stacked=False)[0]


@pytest.mark.parametrize("low", [0, 1, 110, 237])
def test_a_matrix_within_17_exponents_is_exact_with_one_global_scale(low):
    codes, exponents = random_mxfp4(40, 256, low=low, high=low + 17)
    weight = converted(codes, exponents)
    assert weight.global_scale.shape == ()
    assert weight.global_scale >= torch.finfo(torch.float32).smallest_normal
    assert torch.equal(weight.dequantize(torch.float64), decoded(codes, exponents))


def test_rows_that_are_far_apart_are_exact_with_their_own_scales():
    codes, exponents = random_mxfp4(48, 256, low=0, high=17)
    exponents += torch.arange(48, dtype=torch.uint8)[:, None] * 5
    weight = converted(codes, exponents)
    assert weight.global_scale.shape == (48, 1)
    assert torch.equal(weight.dequantize(torch.float64), decoded(codes, exponents))


@pytest.mark.parametrize("exponent", [0, 254])
@pytest.mark.parametrize("zeros", [0x00, 0x88], ids=["positive", "negative"])
def test_the_exponent_of_a_block_of_zeros_does_not_count(exponent, zeros):
    codes, exponents = random_mxfp4(8, 128, low=110, high=127)
    codes[:, :16], exponents[:, 0] = zeros, exponent
    codes[3] = zeros
    weight = converted(codes, exponents)
    assert weight.global_scale.shape == ()
    assert torch.equal(weight.dequantize(torch.float64), decoded(codes, exponents))


@pytest.mark.parametrize("low", [0, 118])
def test_a_wider_row_keeps_its_large_blocks_and_rounds_the_rest(low):
    codes, exponents = random_mxfp4(64, 1024, low=low, high=140)
    # The row's largest block then has the smallest code, which is the bound's worst case.
    codes[:, :16], exponents[:, 0] = 0x11, 141
    original, wanted = codes.clone(), decoded(codes, exponents)
    error = (converted(codes, exponents).dequantize(torch.float64) - wanted).abs()
    assert not error[(exponents >= 141 - 17).repeat_interleave(32, -1)].any()
    assert error.max() == 2.0**-18 * wanted[0, 0]
    assert torch.equal(codes, original)
