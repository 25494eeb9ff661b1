// Conversions and packed arithmetic. A pair is two 16-bit floats in one register.
#pragma once

#include "common/base.cuh"

// The first three match FLOAT_CODES in core/formats.py.
enum class Format { fp16, bf16, fp32, fp4, e4m3 };

template <Format kFormat>
constexpr int kBytesOf = kFormat == Format::fp32   ? 4
                         : kFormat == Format::e4m3 ? 1
                                                   : 2;

template <Format kFormat>
DEVICE uint32_t cvt_rn_x2(float low, float high) {
  uint32_t pair;
  if constexpr (kFormat == Format::fp16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

DEVICE float cvt_f32_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE float cvt_f32_bf16(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

// Four values as e4m3 bytes, the first in the lowest. What is too large becomes 448.
DEVICE uint32_t cvt_e4m3x4(float first, float second, float third, float fourth) {
  uint32_t bytes;
  asm("{\n.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};\n}"
      : "=r"(bytes)
      : "f"(first), "f"(second), "f"(third), "f"(fourth));
  return bytes;
}

// Unlike __byte_perm, this obeys a selector's top bit, which fills the byte with its sign.
DEVICE uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// One half of a pair in both halves. ptxas folds this into the instruction that uses it.
DEVICE uint32_t broadcast_half(uint32_t pair, bool high) {
  uint32_t result;
  if (high) {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\nmov.b32 %0, {high, high};\n}"
        : "=r"(result)
        : "r"(pair));
  } else {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\nmov.b32 %0, {low, low};\n}"
        : "=r"(result)
        : "r"(pair));
  }
  return result;
}

// Keeps subnormal inputs, which dequantization relies on.
template <Format kFormat>
DEVICE uint32_t mul_x2(uint32_t left, uint32_t right) {
  uint32_t product;
  if constexpr (kFormat == Format::fp16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
  } else {
#if TARGET_ARCH >= 900
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(left), "r"(right));
#else
    constexpr uint32_t kPairOfMinusZero = 0x80008000;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;"
        : "=r"(product)
        : "r"(left), "r"(right), "r"(kPairOfMinusZero));
#endif
  }
  return product;
}

DEVICE uint32_t cvt_f16x2_e4m3x2(uint16_t bytes) {
#if TARGET_ARCH >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(bytes));
  return pair;
#else
  // With its bits moved down to fp16's lower four exponent bits, a value is 256 times too small.
  constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x3F803F80, kPairOf256 = 0x5C005C00;
  const uint32_t in_high_bytes = __byte_perm(bytes, 0, 0x1404);
  const uint32_t magnitudes = in_high_bytes >> 1 & kMagnitudes;
  // Only NaN has all seven bits set. Adding one to it carries into fp16's highest exponent bit.
  const uint32_t nan_bits = (magnitudes + 0x00800080) & 0x40004000;
  return mul_x2<Format::fp16>((in_high_bytes & kSigns) | magnitudes | nan_bits, kPairOf256);
#endif
}

// Pair p gets byte p of the codes, with the low nibble in its low half. From sm_100.
DEVICE void cvt_f16x8_e2m1x8(uint32_t (&pairs)[4], uint32_t codes) {
  asm("{\n.reg .b8 b0, b1, b2, b3;\nmov.b32 {b0, b1, b2, b3}, %4;\n"
      "cvt.rn.f16x2.e2m1x2 %0, b0;\ncvt.rn.f16x2.e2m1x2 %1, b1;\n"
      "cvt.rn.f16x2.e2m1x2 %2, b2;\ncvt.rn.f16x2.e2m1x2 %3, b3;\n}"
      : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
      : "r"(codes));
}

DEVICE float ex2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float rcp_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

DEVICE float max_nan(float first, float second) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}

// For each half of two pairs, the larger magnitude, or NaN.
template <Format kFormat>
DEVICE uint32_t max_abs_nan_x2(uint32_t first, uint32_t second) {
  uint32_t pair;
#define LARGER_MAGNITUDES(type)                                                     \
  asm("{\n.reg .b32 a, b;\nabs." type " a, %1;\nabs." type " b, %2;\nmax.NaN." type \
      " %0, a, b;\n}"                                                               \
      : "=r"(pair)                                                                  \
      : "r"(first), "r"(second))
  if constexpr (kFormat == Format::fp16) {
    LARGER_MAGNITUDES("f16x2");
  } else {
    LARGER_MAGNITUDES("bf16x2");
  }
#undef LARGER_MAGNITUDES
  return pair;
}

// The same in one instruction of sm_86 and later, but the signs of the result mean nothing.
template <Format kFormat>
DEVICE uint32_t max_xorsign_abs_nan_x2(uint32_t first, uint32_t second) {
  uint32_t pair;
  if constexpr (kFormat == Format::fp16) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(first), "r"(second));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(first), "r"(second));
  }
  return pair;
}

// A load before griddepcontrol.wait must bypass L1, whose lines may be stale until then.
template <bool kFromL2, typename Value>
DEVICE Value load_value(const Value* address) {
  return kFromL2 ? __ldcg(address) : *address;
}

template <bool kFromL2 = false>
DEVICE float load_float(const void* values, int64_t index, Format format) {
  if (format == Format::fp32) return load_value<kFromL2>(static_cast<const float*>(values) + index);
  const uint16_t bits = load_value<kFromL2>(static_cast<const uint16_t*>(values) + index);
  return format == Format::fp16 ? cvt_f32_f16(bits) : cvt_f32_bf16(bits);
}

template <Format kFormat>
DEVICE void store_float(void* values, int64_t index, float value) {
  if constexpr (kFormat == Format::fp32) {
    static_cast<float*>(values)[index] = value;
  } else {
    static_cast<uint16_t*>(values)[index] = cvt_rn_x2<kFormat>(value, value);
  }
}
