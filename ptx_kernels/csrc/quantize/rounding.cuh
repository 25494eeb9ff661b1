// Turns one block of 16 values into a scale and codes, with the bits of
// core/reference/quantizer.py.
//
// Only Blackwell has a cvt to e2m1, and sm_80 has none to e4m3. So a value is rounded by adding a
// large power of two, which makes the fp32 adder drop the low bits, ties to even.
#pragma once

#include "quantize/magnitude.cuh"

constexpr int kBlockValues = 16;
constexpr int kBlockVectors = kBlockValues / kVectorValues;
constexpr float kLargestCode = 6.0f, kLargestScale = 448.0f, kSmallestScale = 0x1p-9f;
constexpr uint32_t kNanScale = 0x7F;

// From 2^23 on, one ulp is 1: adding it rounds a value to an integer, in the low mantissa bits.
constexpr float kWhole = 0x1p23f;
constexpr uint32_t kWholeBits = 0x4B000000;

DEVICE float dynamic_global_scale(float amax) {
  const float scale = __fdiv_rn(amax, kLargestCode * kLargestScale);
  return scale == 0.0f ? 1.0f : scale;
}

// The e2m1 code of |ratio|, plus kWholeBits. Codes are 0.5 apart up to 2, 1 apart up to 4, and then
// 2 apart, so the code is min(2r, r + 2, r / 2 + 4, 7), rounded. NaN gives 7.
DEVICE uint32_t biased_code(float ratio) {
  const uint32_t steep = __float_as_uint(fmaf(fabsf(ratio), 2.0f, kWhole));
  const uint32_t level = __float_as_uint(__fadd_rn(fabsf(ratio), kWhole + 2.0f));
  const uint32_t shallow = __float_as_uint(fmaf(fabsf(ratio), 0.5f, kWhole + 4.0f));
  return min(min(min(steep, level), shallow), kWholeBits + 7);
}

// Divides by `step` as div.rn does, by a reciprocal and a correction, but refines the reciprocal
// only once for all 16 values. `step` must be far from overflow and underflow.
DEVICE uint2 encode_quickly(const Vector* vectors, float step) {
  float reciprocal = rcp_approx(step);
  reciprocal = fmaf(fmaf(reciprocal, -step, 1.0f), reciprocal, reciprocal);
  uint32_t words[2] = {};
#pragma unroll
  for (int index = kBlockValues - 1; index >= 0; --index) {
    const float value = value_at<kFormat>(vectors, index);
    // Adding +0 turns -0 into +0, whose code must have no sign bit.
    const float rough = fmaf(value, reciprocal, 0.0f);
    const float ratio = fmaf(fmaf(rough, -step, value), reciprocal, rough);
    uint32_t& word = words[index / 8];
    word = __funnelshift_l(__float_as_uint(rough), word, 1) * 8 + biased_code(ratio);
  }
  constexpr uint32_t kEightBiases = kWholeBits * 0x11111111;
  return {words[0] - kEightBiases, words[1] - kEightBiases};
}

// Appends the code of a value, for any step. It is the rare path, so its loops are not unrolled.
DEVICE void append_code(uint64_t& codes, float value, float step) {
  const float ratio = fmaxf(__fdiv_rn(fabsf(value), step), 0.0f);
  codes = codes << 4 | (value < 0.0f) << 3 | biased_code(ratio) - kWholeBits;
}

// A block that lies in memory is read again, which frees its registers.
DEVICE uint2 encode_slowly(const void* block, float step) {
  uint64_t codes = 0;
#pragma unroll 1
  for (int index = kBlockValues - 1; index >= 0; --index) {
    append_code(codes, load_float(block, index, kFormat), step);
  }
  return {uint32_t(codes), uint32_t(codes >> 32)};
}

struct OnlyInRegisters {
  const Vector* vectors;
};

// Registers cannot be indexed, so each turn takes the last word and moves the others up.
DEVICE uint2 encode_slowly(OnlyInRegisters block, float step) {
  constexpr int kWords = kBlockVectors * 4, kWordValues = kBlockValues / kWords;
  Vector held[kBlockVectors];
#pragma unroll
  for (int at = 0; at < kWords; ++at) held[at / 4][at % 4] = block.vectors[at / 4][at % 4];
  uint64_t codes = 0;
#pragma unroll 1
  for (int turn = 0; turn < kWords; ++turn) {
#pragma unroll
    for (int index = kBlockValues - 1; index >= kBlockValues - kWordValues; --index) {
      append_code(codes, value_at<kFormat>(held, index), step);
    }
#pragma unroll
    for (int at = kWords - 1; at > 0; --at) held[at / 4][at % 4] = held[(at - 1) / 4][(at - 1) % 4];
  }
  return {uint32_t(codes), uint32_t(codes >> 32)};
}

struct Quantized {
  uint2 codes;
  uint32_t scale;
};

// `source` is the address that `vectors` were loaded from, or `OnlyInRegisters`.
template <typename Source>
DEVICE Quantized quantize_block(const Vector (&vectors)[kBlockVectors], Source source,
                                float global_scale) {
  const float amax = largest_magnitude(vectors);
  float wanted = __fdiv_rn(amax, __fmul_rn(global_scale, kLargestCode));
  if (wanted == 0.0f || amax == 0.0f) wanted = 1.0f;
  const bool usable = is_finite(amax) && wanted == wanted;
  wanted = fminf(fmaxf(wanted, kSmallestScale), kLargestScale);

  // One ulp of `power` is e4m3's spacing at this exponent, so the sum rounds `wanted` to e4m3.
  constexpr uint32_t kSmallestNormal = 127 - 6;
  const uint32_t exponent = max(__float_as_uint(wanted) >> 23, kSmallestNormal);
  const float power = __uint_as_float((exponent + 20) << 23), total = __fadd_rn(wanted, power);
  const uint32_t scale = (exponent - kSmallestNormal) * 8 + (__float_as_uint(total) & 0xFF);
  const float step = __fmul_rn(__fsub_rn(total, power), global_scale);

  if (usable && global_scale > 0x1p-50f && global_scale < 0x1p50f) {
    return {encode_quickly(vectors, step), scale};
  }
  // The host cannot check a scale on the GPU. A negative one gives NaN, where zeros would go
  // unseen.
  const bool is_nan = !usable || global_scale < 0.0f;
  return {encode_slowly(source, is_nan ? __uint_as_float(0x7FFFFFFF) : step),
          is_nan ? kNanScale : scale};
}
