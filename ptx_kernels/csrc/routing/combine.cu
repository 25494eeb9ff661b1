// For each token, the weighted sum of its picks' rows, in fp32 and in the order of the picks. A
// place of -1 marks a pick that named no expert, and adds nothing even if its weight is NaN.
//
// A thread takes one vector of one token: 16 bytes, or a single value if the rows are not made of
// whole 16 bytes, since wider accesses would then be misaligned.
#include "common/vector.cuh"
#include "ptx/control.cuh"

constexpr Format kFormat = Format::ROWS_FORMAT;
constexpr int kValues = VECTOR_VALUES;
constexpr bool kScalar = kValues == 1;
static_assert(kScalar || kValues == kVectorValuesOf<kFormat>);
constexpr int kThreads = THREADS;
constexpr int kPicksInFlight = 8;

struct Params {
  const void* rows;
  const int* places;
  const void* weights;
  void* result;
  int top_k, row_vectors;
};

// Without the second bound, ptxas saves registers by loading the rows one after another.
extern "C" __global__ void __launch_bounds__(kThreads, 4)
    combine(const __grid_constant__ Params params) {
  const uint32_t across = ceil_div(params.row_vectors, kThreads), token = blockIdx.x / across;
  const int column = blockIdx.x % across * kThreads + threadIdx.x;
  const int end = (token + 1) * params.top_k;
  pdl_wait_and_trigger();
  if (column >= params.row_vectors) return;

  float sums[kValues] = {};
  for (int first = token * params.top_k; first < end; first += kPicksInFlight) {
    int places[kPicksInFlight];
    float weights[kPicksInFlight];
#pragma unroll
    for (int at = 0; at < kPicksInFlight; ++at) {
      const bool exists = first + at < end;
      places[at] = exists ? params.places[first + at] : -1;
      weights[at] = exists ? load_float(params.weights, first + at, Format::WEIGHTS_FORMAT) : 0.0f;
    }
    Vector rows[kPicksInFlight] = {};
    float scalars[kPicksInFlight] = {};
#pragma unroll
    for (int at = 0; at < kPicksInFlight; ++at) {
      if (places[at] < 0) continue;
      const int64_t vector = int64_t{places[at]} * params.row_vectors + column;
      if constexpr (kScalar) {
        scalars[at] = load_float(params.rows, vector, kFormat);
      } else {
        GlobalAddress(static_cast<const Vector*>(params.rows) + vector).load_last(rows[at]);
      }
    }
#pragma unroll
    for (int index = 0; index < kPicksInFlight * kValues; ++index) {
      const int at = index / kValues;
      if (places[at] >= 0) {
        const float value = kScalar ? scalars[at] : value_at<kFormat>(rows, index);
        sums[index % kValues] += weights[at] * value;
      }
    }
  }
  const int64_t vector = int64_t{token} * params.row_vectors + column;
  if constexpr (kScalar) {
    store_float<kFormat>(params.result, vector, sums[0]);
  } else {
    static_cast<uint4*>(params.result)[vector] = round_to_vector<kFormat>(sums);
  }
}
