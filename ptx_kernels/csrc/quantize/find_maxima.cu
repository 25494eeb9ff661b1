// The quantizer's first pass, where it fits the global scale. A block takes one part of a matrix.
#include "quantize/call.cuh"

constexpr int kThreads = kWarpSize * kWarpSize;
constexpr int kLoadsInFlight = 4;

extern "C" __global__ void __launch_bounds__(kThreads)
    find_maxima(const __grid_constant__ Call call) {
  __shared__ float of_warp[kWarpSize];
  const int64_t vectors = int64_t{call.rows} * (call.k / kVectorValues);
  const uint4* x = call.x + blockIdx.x / call.parts * vectors;
  follow_previous_launch();

  float largest = 0.0f;
  for (int64_t first = blockIdx.x % call.parts * kLoadsInFlight * kThreads + threadIdx.x;
       first < vectors; first += call.parts * kLoadsInFlight * kThreads) {
    float values[kLoadsInFlight * kVectorValues];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int64_t at = first + load * kThreads;
      unpack(values + load * kVectorValues, x[at < vectors ? at : first]);
    }
#pragma unroll
    for (float value : values) {
      if (is_finite(value)) largest = fmaxf(largest, fabsf(value));
    }
  }
  largest = largest_in_warp(largest);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  largest = largest_in_warp(of_warp[threadIdx.x]);
  if (threadIdx.x == 0) call.maxima[blockIdx.x] = largest;
}
