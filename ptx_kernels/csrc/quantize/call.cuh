// What the quantizer's two kernels share.
#pragma once

#include "ptx/control.cuh"
#include "ptx/floats.cuh"
#include "ptx/global.cuh"

constexpr Format kFormat = Format::X_FORMAT;
constexpr int kValueBytes = kFormat == Format::fp32 ? 4 : 2;
constexpr int kVectorValues = 16 / kValueBytes;

struct Call {
  float* maxima;  // [matrix][part]: the largest finite magnitude of each part of a matrix.
  const uint4* x;
  uint2* data;
  uint8_t* scales;
  float* global_scale;
  int64_t global_step;
  int rows, k, parts;
};

DEVICE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7F800000); }

using Vector = uint32_t[4];

DEVICE float half_of(uint32_t pair, bool high) {
  if constexpr (kFormat == Format::fp16) return fp16_to_float(high ? pair >> 16 : pair);
  return __uint_as_float(high ? pair & 0xFFFF0000 : pair << 16);
}

DEVICE float value_at(const Vector* vectors, int index) {
  const Vector& vector = vectors[index / kVectorValues];
  if constexpr (kFormat == Format::fp32) return __uint_as_float(vector[index % 4]);
  return half_of(vector[index / 2 % 4], index % 2);
}

// NaN if any value is.
template <int kCount>
DEVICE float largest_magnitude(const Vector (&vectors)[kCount]) {
  if constexpr (kFormat == Format::fp32) {
    float largest = 0.0f;
#pragma unroll
    for (int index = 0; index < kCount * 4; ++index) {
      largest = larger_or_nan(largest, fabsf(value_at(vectors, index)));
    }
    return largest;
  } else {
    uint32_t pair = vectors[0][0];
#pragma unroll
    for (int index = 1; index < kCount * 4; ++index) {
      pair = larger_magnitudes<kFormat>(pair, vectors[index / 4][index % 4]);
    }
    return larger_or_nan(half_of(pair, false), half_of(pair, true));
  }
}

DEVICE float largest_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
