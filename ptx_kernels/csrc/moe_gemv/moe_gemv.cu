// Either half of an MoE layer for few tokens. Each pick is a GEMV, so nothing is sorted or copied.
//
// The first half runs gate and up, and writes a row for each pick. In the second, the warps of a
// CTA take the picks of one token, run down, and add the results up with the router's weights. It
// loads its first weights while the first half still runs. No CTA waits for another.
#include "common/options.cuh"
#include "moe_gemv/main_loop.cuh"
#include "ptx/control.cuh"

using namespace gemv;

// ptx_kernels/moe_gemv/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr bool kIsDown = IS_DOWN;
  static constexpr int kRuns = RUNS;    // Of each matrix.
  static constexpr int kDepth = DEPTH;  // Blocks of K whose loads are in flight.
};

using Config = GemvConfig<Options>;
using Finish = Epilogue<Config>;

// The four lanes of a row share out its runs for the epilogue.
constexpr int kLaneRuns = ceil_div(Config::kAllRuns, kPieces);

DEVICE uint32_t run_of_lane(int at) { return at * kPieces + lane_index() % kPieces; }

// The low and the high word. A number of 32 bits is read twice, since a branch would put one load
// behind the other.
DEVICE uint2 load_number(const Params& params, uint32_t pick) {
  const int* address = params.group.offsets + (pick << params.has_wide_picks);
  return {uint32_t(load_value<Config::kIsDown>(address)),
          uint32_t(load_value<Config::kIsDown>(address + params.has_wide_picks))};
}

// The expert that a pick's number names, or -1.
DEVICE int expert_of(const Params& params, uint2 number) {
  const bool is_small = number.y * params.has_wide_picks == 0;
  return is_small & (number.x < params.group.count) ? int(number.x) : -1;
}

struct Pick {
  int expert;
  float factor;  // The router's weight.
};

// One warp reads for the whole CTA, since L2 serves loads of one address one after the other.
DEVICE Pick read_pick_early(const Params& params, const Place<Config>& place) {
  __shared__ Pick picks[kMostWarps];
  if (threadIdx.x < params.picks_per_output) {
    const uint32_t pick = place.output_row * params.picks_per_output + threadIdx.x;
    picks[threadIdx.x] = {
        expert_of(params, load_number(params, pick)),
        load_float<true>(params.router_weights, pick, Format(params.router_format))};
  }
  __syncthreads();
  return picks[place.slot];
}

// Adds the warps' parts in a fixed order.
DEVICE void write_output(const Params& params, const Place<Config>& place,
                         const float (*parts)[Config::kAllRuns * kRunRows]) {
  constexpr int kColumns = Config::kRuns * kRunRows;
  const int column = place.column(threadIdx.x / kRunRows, threadIdx.x % kRunRows);
  if (threadIdx.x >= kColumns || column >= params.group.n) return;
  float values[2] = {};
#pragma unroll
  for (uint32_t warp = 0; warp < kMostWarps; ++warp) {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      values[which] +=
          warp < blockDim.x / kWarpSize ? parts[warp][which * kColumns + threadIdx.x] : 0.0f;
    }
  }
  store_float<Config::kOutFormat>(params.group.out,
                                  int64_t{place.output_row} * params.group.n + column,
                                  Finish::activated(params.group, values[0], values[1]));
}

extern "C" __global__ void __maxnreg__(REGISTERS) moe_gemv(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) uint8_t tokens[];
  __shared__ float parts[kMostWarps][Config::kAllRuns * kRunRows];
  const Group& group = params.group;
  const Place<Config> place(params);
  const uint32_t row = lane_index() / kPieces;
  TokenStager<Config> stager(params, place);
  MainLoop<Config> loop(params, place);
  Pick pick;
  if constexpr (Config::kIsDown) {
    // The first half lets this one start only after its own wait, so all that came before it has
    // finished. Everything but the first half's output may be read at once.
    pick = read_pick_early(params, place);
  } else {
    // One CTA of each pick is enough, and more would queue up at the same line of L2.
    if (place.first_column == 0) {
      GlobalAddress(group.offsets + (place.pick << params.has_wide_picks)).prefetch();
      stager.prefetch();
    }
    pdl_wait_and_trigger();
    stager.start();
    const uint2 number = load_number(params, place.pick);
    stager.find_input_scale();
    pick = {expert_of(params, number), 1.0f};
  }
  const Tile tile = {.matrix = max(pick.expert, 0), .is_zero = pick.expert < 0};
  loop.start(group, tile);
  Channel channels[kLaneRuns];
#pragma unroll
  for (int at = 0; at < kLaneRuns; ++at) {
    const uint32_t run = run_of_lane(at) % Config::kAllRuns;
    channels[at] = Finish::load_channel<Config::kIsDown>(group, tile, run / Config::kRuns,
                                                         place.column(run, row));
  }
  if constexpr (Config::kIsDown) {
    stager.find_input_scale();
    pdl_wait_and_trigger();
    stager.start();
  }
  const uint32_t token = smem_address(tokens) + place.slot * round_up(group.k, kBlockK) * 2;
  const float token_scale = stager.finish(token);
  __syncthreads();

  float sums[Config::kAllRuns];
  loop.run(sums, token);
#pragma unroll
  for (int at = 0; at < kLaneRuns; ++at) {
    // Indexing `sums` by the lane would move it from registers to local memory.
    const float* four = sums + at * kPieces;
    const float even = lane_index() & 2 ? four[2 % Config::kAllRuns] : four[0];
    const float odd = lane_index() & 2 ? four[3 % Config::kAllRuns] : four[1];
    const float sum = lane_index() & 1 ? odd : even;
    if (place.k_warp > 0) channels[at].bias = 0.0f;
    // A pick that names no expert adds nothing, even if its weight is NaN.
    const float part =
        tile.is_zero ? 0.0f : pick.factor * Finish::affine(sum, token_scale, channels[at]);
    if (run_of_lane(at) < Config::kAllRuns)
      parts[threadIdx.x / kWarpSize][run_of_lane(at) * kRunRows + row] = part;
  }
  __syncthreads();
  write_output(params, place, parts);
}
