// What the quantizer's two kernels share.
#pragma once

#include "ptx/control.cuh"
#include "ptx/floats.cuh"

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

DEVICE void unpack(float* values, uint4 vector) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if constexpr (kFormat == Format::fp32) {
      values[index] = __uint_as_float(words[index]);
    } else if constexpr (kFormat == Format::fp16) {
      values[2 * index] = fp16_to_float(words[index]);
      values[2 * index + 1] = fp16_to_float(words[index] >> 16);
    } else {
      values[2 * index] = __uint_as_float(words[index] << 16);
      values[2 * index + 1] = __uint_as_float(words[index] & 0xFFFF0000);
    }
  }
}

DEVICE float largest_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
