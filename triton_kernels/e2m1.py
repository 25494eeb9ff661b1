"""Exact dequantization of e2m1 codes to 16-bit floats, with shifts, masks and one multiply.

A code's sign goes to bit 15, and its other three bits to the two lowest exponent bits and the
highest mantissa bit. That is its value times 2^-14 in fp16, or 2^-126 in bf16. One multiply applies
the block scale and removes most of that factor, which gives value * scale / GAIN. A multiplier
that removed all of it would overflow fp16, so the GEMM multiplies its accumulators by GAIN.
"""

import triton
import triton.language as tl

GAIN = tl.constexpr(128.0)


@triton.constexpr_function
def mma_type(a_format: str) -> tl.dtype:
    return tl.bfloat16 if a_format == "bf16" else tl.float16


@triton.jit
def scale_as_fp16(scale_bytes: tl.tensor) -> tl.tensor:
    """Converts the e4m3 in the low byte, times 2^-8. sm_80 has no instruction for this."""
    bits = (scale_bytes & 0x7F) << 7 | (scale_bytes & 0x80) << 8
    bits = tl.where(scale_bytes & 0x7F == 0x7F, 0x7E00, bits)
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def dequantize_words(
    packed: tl.tensor, scale_bytes: tl.tensor, dtype: tl.constexpr, use_assembly: tl.constexpr
) -> tl.tuple:
    """Dequantizes the four codes in each int16 of `packed`, into one tensor for each position.

    The low byte of the matching element of `scale_bytes` is their block scale.
    """
    multiplier = scale_as_fp16(scale_bytes) * 32768.0
    if use_assembly:
        if dtype == tl.bfloat16:
            multiplier = (multiplier.to(tl.float32) * 2.0**112).to(dtype)
        parts = tl.inline_asm_elementwise(
            _packed_ptx(dtype),
            "=r,=r,=r,=r,r,r",
            [packed, multiplier],
            _four_of(dtype),
            is_pure=True,
            pack=2,
        )
    else:
        parts = (
            (_top_code(packed << 12) * multiplier).to(dtype),
            (_top_code(packed << 8) * multiplier).to(dtype),
            (_top_code(packed << 4) * multiplier).to(dtype),
            (_top_code(packed) * multiplier).to(dtype),
        )
    return parts


@triton.jit
def _top_code(packed: tl.tensor) -> tl.tensor:
    return (packed & -0x8000 | packed >> 3 & 0x0E00).to(tl.float16, bitcast=True)


@triton.constexpr_function
def _four_of(dtype: tl.dtype) -> tuple[tl.dtype, ...]:
    return (dtype,) * 4


@triton.constexpr_function
def _packed_ptx(dtype: tl.dtype) -> str:
    """PTX for two int16s at once, which the compiler would otherwise take one by one.

    Each 16-bit half of `low` and `high` collects two codes: one at its final bits, and one that a
    left shift by `step` brings there.
    """
    if dtype == tl.float16:
        kind, signs, value, sign_up, rest_up, rest_down, step = "f16", 0x8080, 0x8E00, 4, 1, 3, 8
        outputs = "$0", "$1", "$2", "$3"
    else:
        kind, signs, value, sign_up, rest_up, rest_down, step = "bf16", 0x8800, 0x81C0, 8, 2, 6, 4
        outputs = "$0", "$2", "$1", "$3"
    signs, value = signs * 0x10001, value * 0x10001
    return f"""{{
        .reg .b32 low, high, low_up, high_up, minus_zero;
        shl.b32 low, $4, {sign_up};
        shl.b32 high, $4, {rest_up};
        lop3.b32 low, low, high, {signs}, 0xE4;
        shr.b32 high, $4, {rest_down};
        lop3.b32 high, $4, high, {signs}, 0xE4;
        shl.b32 low_up, low, {step};
        shl.b32 high_up, high, {step};
        and.b32 low_up, low_up, {value};
        and.b32 high_up, high_up, {value};
        and.b32 low, low, {value};
        and.b32 high, high, {value};
        mov.b32 minus_zero, 0x80008000;
        fma.rn.{kind}x2 {outputs[0]}, low_up, $5, minus_zero;
        fma.rn.{kind}x2 {outputs[1]}, high_up, $5, minus_zero;
        fma.rn.{kind}x2 {outputs[2]}, low, $5, minus_zero;
        fma.rn.{kind}x2 {outputs[3]}, high, $5, minus_zero;
    }}"""
