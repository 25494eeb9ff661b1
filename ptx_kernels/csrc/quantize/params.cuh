// The parameters of the quantizer's kernels.
#pragma once

#include "ptx/control.cuh"
#include "quantize/input_scales.cuh"
#include "quantize/magnitude.cuh"

struct Params {
  float* maxima;  // [matrix][part]: the largest finite magnitude of each part of a matrix.
  const uint4* x;
  uint2* data;
  uint8_t* scales;
  float* global_scale;
  int64_t matrix_stride, row_stride;  // Of `global_scale`, in elements.
  InputScales input_scales;
  int rows, k, parts;
};
