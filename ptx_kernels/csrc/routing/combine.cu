// For each token, the weighted sum of its picks' rows. A thread takes 16 bytes of one token.
#include "common/vector.cuh"
#include "ptx/control.cuh"

constexpr Format kFormat = Format::ROWS_FORMAT;
constexpr int kValues = kVectorValuesOf<kFormat>;
constexpr int kThreads = THREADS;
constexpr int kPicksInFlight = 8;

struct Call {
  const Vector* rows;
  const int* places;
  const void* weights;
  uint4* result;
  int top_k, row_vectors;
};

extern "C" __global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Call call) {
  const uint32_t across = ceil_div(call.row_vectors, kThreads), token = blockIdx.x / across;
  const int column = blockIdx.x % across * kThreads + threadIdx.x;
  const int end = (token + 1) * call.top_k;
  follow_previous_launch();
  if (column >= call.row_vectors) return;

  float sums[kValues] = {};
  for (int first = token * call.top_k; first < end; first += kPicksInFlight) {
    int places[kPicksInFlight];
    float weights[kPicksInFlight];
#pragma unroll
    for (int at = 0; at < kPicksInFlight; ++at) {
      const bool exists = first + at < end;
      places[at] = exists ? call.places[first + at] : -1;
      weights[at] = exists ? load_float(call.weights, first + at, Format::WEIGHTS_FORMAT) : 0.0f;
    }
    Vector rows[kPicksInFlight] = {};
#pragma unroll
    for (int at = 0; at < kPicksInFlight; ++at) {
      if (places[at] < 0) continue;
      GlobalAddress(call.rows + int64_t{places[at]} * call.row_vectors + column).load(rows[at]);
    }
#pragma unroll
    for (int index = 0; index < kPicksInFlight * kValues; ++index) {
      const int at = index / kValues;
      if (places[at] >= 0) sums[index % kValues] += weights[at] * value_at<kFormat>(rows, index);
    }
  }
  call.result[int64_t{token} * call.row_vectors + column] = round_to_vector<kFormat>(sums);
}
