// Adds a residual to each row, and writes both the sum and its RMS norm. A CTA takes one row.
//
// A model has this between two GEMMs. Unlike a compiler's kernel, it starts while the first is
// running and lets the second start early. All arithmetic is in fp32, and each result is rounded
// once.
#include "common/vector.cuh"
#include "ptx/control.cuh"

constexpr Format kFormat = Format::FORMAT;
constexpr int kValues = kVectorValuesOf<kFormat>;
constexpr int kVectors = VECTORS;  // Of each thread.
constexpr int kMostThreads = MOST_THREADS;

struct Params {
  const uint4 *x, *residual, *weight;
  uint4 *normed, *sum;
  uint32_t row_vectors;
  float inverse_width, epsilon;
};

DEVICE float sum_in_cta(float value) {
  __shared__ float of_warp[kMostThreads / kWarpSize];
  value = sum_in_warp(value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return sum_in_warp(lane_index() < blockDim.x / kWarpSize ? of_warp[lane_index()] : 0.0f);
}

extern "C" __global__ void __launch_bounds__(kMostThreads)
    add_rms_norm(const __grid_constant__ Params params) {
  const uint64_t row = uint64_t{blockIdx.x} * params.row_vectors;
  const auto column_of = [](int at) { return at * blockDim.x + threadIdx.x; };
  GlobalAddress x_at[kVectors], residual_at[kVectors], weight_at[kVectors];
#pragma unroll
  for (int at = 0; at < kVectors; ++at) {
    // A thread past the row's end repeats the last vector, and drops its results.
    const uint32_t column = min(column_of(at), params.row_vectors - 1);
    x_at[at] = params.x + row + column;
    residual_at[at] = params.residual + row + column;
    weight_at[at] = params.weight + column;
    if (blockIdx.x == 0) weight_at[at].prefetch();
  }
  pdl_wait_and_trigger();

  Vector x[kVectors], residual[kVectors], weight[kVectors];
#pragma unroll
  for (int at = 0; at < kVectors; ++at) {
    x_at[at].load(x[at]);
    residual_at[at].load(residual[at]);
    weight_at[at].load(weight[at]);
  }
  float sums[kVectors][kValues], squares = 0.0f;
#pragma unroll
  for (int at = 0; at < kVectors; ++at) {
    if (column_of(at) >= params.row_vectors) break;
#pragma unroll
    for (int index = 0; index < kValues; ++index) {
      sums[at][index] = value_at<kFormat>(x + at, index) + value_at<kFormat>(residual + at, index);
      squares += sums[at][index] * sums[at][index];
    }
    params.sum[row + column_of(at)] = round_to_vector<kFormat>(sums[at]);
  }
  const float scale = rsqrtf(sum_in_cta(squares) * params.inverse_width + params.epsilon);
#pragma unroll
  for (int at = 0; at < kVectors; ++at) {
    if (column_of(at) >= params.row_vectors) break;
#pragma unroll
    for (int index = 0; index < kValues; ++index) {
      sums[at][index] = sums[at][index] * scale * value_at<kFormat>(weight + at, index);
    }
    params.normed[row + column_of(at)] = round_to_vector<kFormat>(sums[at]);
  }
}
