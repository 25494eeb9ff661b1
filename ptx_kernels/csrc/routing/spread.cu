// Copies each pick's token to its row, by a counting sort. A pick is one token's choice of one
// expert, and its key is that expert's index.
//
// Each CTA copies `share` consecutive picks. To place them it needs the histogram of all keys, and
// that of the picks before its own. It builds both itself, so no CTA waits for another. Within an
// expert the order of rows may vary, which changes no result, since a GEMM treats rows alike.
//
// For a GEMM that gathers the tokens itself, it writes only each row's token number.
#include "ptx/control.cuh"
#include "ptx/global.cuh"

constexpr int kMaxThreads = 1024;
constexpr int kKeysInFlight = 8, kVectorsInFlight = 8;
constexpr int kLineVectors = 128 / sizeof(uint4);

struct Params {
  const uint4* x;
  const INDEX* index;
  uint4* rows;  // Null if the token numbers are wanted instead. They follow the ends.
  int* ends;
  int* places;
  int picks, top_k, row_vectors, experts, share;

  // An index that names no expert gets the key `experts`, so that its row goes last.
  DEVICE int key(int pick) const {
    const INDEX value = index[pick];
    return value >= 0 && value < experts ? value : experts;
  }
};

// No copy can start until the keys are counted, so DRAM fetches the first tokens meanwhile.
DEVICE void prefetch_tokens(const Params& params, int first, int end) {
  const int64_t vector =
      int64_t{first / params.top_k} * params.row_vectors + threadIdx.x * kLineVectors;
  if (vector < int64_t{(end - 1) / params.top_k + 1} * params.row_vectors) {
    GlobalAddress(params.x + vector).prefetch();
  }
}

// Counts the picks before `first` in `earlier`, and all others in `later`.
DEVICE void count_keys(const Params& params, int first, int* earlier, int* later) {
  for (int base = threadIdx.x; base < params.picks; base += kKeysInFlight * blockDim.x) {
    int keys[kKeysInFlight];
#pragma unroll
    for (int at = 0; at < kKeysInFlight; ++at) {
      keys[at] = params.key(min(base + at * int(blockDim.x), params.picks - 1));
    }
#pragma unroll
    for (int at = 0; at < kKeysInFlight; ++at) {
      const int pick = base + at * blockDim.x;
      if (pick < params.picks) atomicAdd((pick < first ? earlier : later) + keys[at], 1);
    }
  }
}

// One warp scans the counts. `cursors` comes as the counts of earlier picks, and leaves as the row
// of this CTA's first pick of each key.
DEVICE void add_starts(const Params& params, const int* later, int* cursors) {
  int before = 0;
  for (int first = 0; first <= params.experts; first += kWarpSize) {
    const int key = first + lane_index();
    const int count = key <= params.experts ? cursors[key] + later[key] : 0;
    const int end = running_sum_in_warp(count) + before;
    if (key <= params.experts) cursors[key] += end - count;
    if (key < params.experts && blockIdx.x == 0) params.ends[key] = end;
    before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
}

DEVICE int take_row(const Params& params, int* cursors, int pick) {
  const int key = params.key(pick), row = atomicAdd(cursors + key, 1);
  params.places[pick] = key < params.experts ? row : -1;
  return row;
}

DEVICE void copy_row(uint4* destination, const uint4* source, int vectors) {
  for (int first = lane_index(); first < vectors; first += kVectorsInFlight * kWarpSize) {
    uint4 held[kVectorsInFlight];
#pragma unroll
    for (int at = 0; at < kVectorsInFlight; ++at) {
      held[at] = source[min(first + at * kWarpSize, vectors - 1)];
    }
#pragma unroll
    for (int at = 0; at < kVectorsInFlight; ++at) {
      if (first + at * kWarpSize < vectors) destination[first + at * kWarpSize] = held[at];
    }
  }
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    spread(const __grid_constant__ Params params) {
  extern __shared__ int counts[];
  int* cursors = counts + params.experts + 1;
  for (int at = threadIdx.x; at < 2 * (params.experts + 1); at += blockDim.x) counts[at] = 0;
  const int first = blockIdx.x * params.share, end = min(first + params.share, params.picks);
  if (params.rows) prefetch_tokens(params, first, end);
  __syncthreads();
  pdl_wait_and_trigger();

  count_keys(params, first, cursors, counts);
  __syncthreads();
  const int warp = warp_index(), warps = blockDim.x / kWarpSize;
  if (warp == 0) add_starts(params, counts, cursors);
  __syncthreads();

  if (!params.rows) {
    for (int pick = first + threadIdx.x; pick < end; pick += blockDim.x) {
      params.ends[params.experts + take_row(params, cursors, pick)] = pick / params.top_k;
    }
    return;
  }
  for (int pick = first + warp; pick < end; pick += warps) {
    int row = 0;
    if (lane_index() == 0) row = take_row(params, cursors, pick);
    row = __shfl_sync(kAllLanes, row, 0);
    copy_row(params.rows + int64_t{row} * params.row_vectors,
             params.x + int64_t{pick / params.top_k} * params.row_vectors, params.row_vectors);
  }
}
