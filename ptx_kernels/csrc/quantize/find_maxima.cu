// The first of two launches that give a matrix a dynamic global scale. Each of a matrix's `parts`
// CTAs finds the amax of its share, and quantize_tiles.cu takes the largest of these.
#include "quantize/params.cuh"

constexpr int kThreads = kWarpSize * kWarpSize;
constexpr int kLoadsInFlight = 4;

extern "C" __global__ void __launch_bounds__(kThreads)
    find_maxima(const __grid_constant__ Params params) {
  __shared__ float of_warp[kWarpSize];
  const int64_t vectors = int64_t{params.rows} * (params.k / kVectorValues);
  const uint4* x = params.x + blockIdx.x / params.parts * vectors;
  pdl_wait_and_trigger();

  float largest = 0.0f;
  for (int64_t first = blockIdx.x % params.parts * kLoadsInFlight * kThreads + threadIdx.x;
       first < vectors; first += params.parts * kLoadsInFlight * kThreads) {
    Vector loaded[kLoadsInFlight];
#pragma unroll
    for (int load = 0; load < kLoadsInFlight; ++load) {
      const int64_t at = first + load * kThreads;
      GlobalAddress(x + (at < vectors ? at : first)).load(loaded[load]);
    }
    largest = fmaxf(largest, largest_finite_magnitude(loaded));
  }
  largest = largest_in_warp(largest);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  largest = largest_in_warp(of_warp[threadIdx.x]);
  if (threadIdx.x == 0) params.maxima[blockIdx.x] = largest;
}
