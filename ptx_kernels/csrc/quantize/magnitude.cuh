// The format of the values to quantize, which the macro X_FORMAT sets, and their largest magnitude.
#pragma once

#include "common/vector.cuh"

constexpr Format kFormat = Format::X_FORMAT;
constexpr int kVectorValues = kVectorValuesOf<kFormat>;

DEVICE bool is_finite(float value) { return fabsf(value) < __uint_as_float(0x7F800000); }

// The amax, which is NaN if any value is NaN.
template <int kCount>
DEVICE float largest_magnitude(const Vector (&vectors)[kCount]) {
  if constexpr (kFormat == Format::fp32) {
    float largest = 0.0f;
#pragma unroll
    for (int index = 0; index < kCount * 4; ++index) {
      largest = max_nan(largest, fabsf(value_at<kFormat>(vectors, index)));
    }
    return largest;
  } else {
    uint32_t pair = vectors[0][0];
#pragma unroll
    for (int index = 1; index < kCount * 4; ++index) {
      pair = max_abs_nan_x2<kFormat>(pair, vectors[index / 4][index % 4]);
    }
    return max_nan(half_of<kFormat>(pair, false), half_of<kFormat>(pair, true));
  }
}

// Passes over NaN and infinities, so that they spoil only their own blocks.
template <int kCount>
DEVICE float largest_finite_magnitude(const Vector (&vectors)[kCount]) {
  float largest = largest_magnitude(vectors);
  if (is_finite(largest)) return largest;
  largest = 0.0f;
#pragma unroll
  for (int index = 0; index < kCount * kVectorValues; ++index) {
    const float value = value_at<kFormat>(vectors, index);
    if (is_finite(value)) largest = fmaxf(largest, fabsf(value));
  }
  return largest;
}

DEVICE float largest_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
