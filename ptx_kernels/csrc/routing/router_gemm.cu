// A router's logits for few tokens: x times the transpose of a 16-bit weight, with fp32 sums.
//
// The weight is so small that only latency counts. So it is spread over many CTAs, each with one
// MMA's tile of 16 tokens by 8 experts, and their warps take turns along K. Operands go from global
// memory straight to registers.
#include "common/vector.cuh"
#include "ptx/control.cuh"
#include "ptx/mma.cuh"

constexpr Format kFormat = Format::FORMAT;
constexpr int kWarps = WARPS;
constexpr int kTileTokens = 16, kTileExperts = 8;
constexpr int kRowLanes = 4;  // They read adjacent vectors of one row.
constexpr int kStepsInFlight = 4;

struct Params {
  const uint4 *x, *weight;
  void* logits;
  uint32_t tokens, experts, row_vectors, expert_tiles;
};

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    router_gemm(const __grid_constant__ Params params) {
  __shared__ float parts[kWarps][kTileTokens * kTileExperts];
  const uint32_t token_tile = blockIdx.x / params.expert_tiles;
  const uint32_t first_token = token_tile * kTileTokens;
  const uint32_t first_expert = (blockIdx.x - token_tile * params.expert_tiles) * kTileExperts;
  const uint32_t warp = warp_index(), row = lane_index() / kRowLanes;
  // Rows past an edge repeat the last, and their results are dropped.
  const auto address_of = [&](const uint4* matrix, uint32_t index, uint32_t rows) {
    return GlobalAddress(matrix + uint64_t{min(index, rows - 1)} * params.row_vectors +
                         lane_index() % kRowLanes);
  };
  const GlobalAddress weight = address_of(params.weight, first_expert + row, params.experts);
  const GlobalAddress upper = address_of(params.x, first_token + row, params.tokens);
  const GlobalAddress lower = address_of(params.x, first_token + row + 8, params.tokens);
  const uint32_t steps = params.row_vectors / kRowLanes;
  constexpr uint32_t kStepBytes = kRowLanes * sizeof(uint4);
  if (token_tile == 0) {
#pragma unroll 1
    for (uint32_t step = warp; step < steps; step += kWarps)
      (weight + step * kStepBytes).prefetch();
  }
  pdl_wait_and_trigger();

  float acc[4] = {};
#pragma unroll 1
  for (uint32_t first = warp * kStepsInFlight; first < steps; first += kWarps * kStepsInFlight) {
    Vector a[kStepsInFlight][2], b[kStepsInFlight];
#pragma unroll
    for (int at = 0; at < kStepsInFlight; ++at) {
      const uint32_t offset = min(first + at, steps - 1) * kStepBytes;
      (weight + offset).load(b[at]);
      (upper + offset).load(a[at][0]);
      (lower + offset).load(a[at][1]);
    }
    // K may be visited in any order if both operands agree, so each vector feeds two MMAs as it is.
#pragma unroll
    for (int at = 0; at < kStepsInFlight; ++at) {
      if (first + at >= steps) break;
#pragma unroll
      for (int word = 0; word < 4; word += 2) {
        const auto& [top, bottom] = a[at];
        mma_sync<kFormat>(acc, {top[word], bottom[word], top[word + 1], bottom[word + 1]},
                          b[at] + word);
      }
    }
  }
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    parts[warp][index / 2 * 8 * kTileExperts + lane_index() * 2 + index % 2] = acc[index];
  }
  __syncthreads();

  const uint32_t token = first_token + threadIdx.x / kTileExperts;
  const uint32_t expert = first_expert + threadIdx.x % kTileExperts;
  if (token >= min(params.tokens, first_token + kTileTokens) || expert >= params.experts) return;
  float sum = 0.0f;
#pragma unroll
  for (int part = 0; part < kWarps; ++part) sum += parts[part][threadIdx.x];
  store_float<kFormat>(params.logits, int64_t{token} * params.experts + expert, sum);
}
