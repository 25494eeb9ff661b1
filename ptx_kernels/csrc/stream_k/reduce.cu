// Adds up the partial sums of stream-K, in the order of the workers, and writes the output.
//
// A lane takes the sums that one lane of the GEMM held. The tile's size is a run-time
// value, so that one binary follows all of the GEMM's.
#include "epilogue/warp.cuh"
#include "ptx/control.cuh"
#include "stream_k/partition.cuh"

// ptx_kernels/stream_k.py sets the macros.
struct Options : ProblemOptions {
  static constexpr Format kMmaFormat = Format::MMA_FORMAT;  // Of the GEMM that left the sums.
  static constexpr bool kGathered = false;
  static constexpr bool kWideStores = WIDE_STORES;
  static constexpr int kWarps = WARPS;
};

struct Config : Options, AccScaling<Options> {};

struct Params {
  Group group;
  Fp8Scales fp8_scales;
  StreamK stream_k;
  int block_m, block_n;
};

constexpr int kPanelsAtOnce = 2, kPartsAtOnce = 4;

// A unit is kPanelsAtOnce panels of 16 weight rows.
DEVICE void reduce_unit(const Params& params, uint32_t unit) {
  const StreamK& stream_k = params.stream_k;
  const uint32_t panels = params.block_m / kPanelTokens, units = ceil_div(panels, kPanelsAtOnce);
  const uint32_t row_warps = params.block_n * Config::kMatrices / 16;
  const uint32_t first_panel = unit % units * kPanelsAtOnce, row_warp = unit / units % row_warps;
  const uint32_t index = unit / units / row_warps;
  const uint32_t first_worker = stream_k.worker_at(index * stream_k.k_blocks);
  const uint32_t parts = stream_k.worker_at((index + 1) * stream_k.k_blocks - 1) - first_worker + 1;
  const uint32_t slot_size = row_warps * panels * kWarpSize;
  const float4* partials = stream_k.partials + (first_worker + index) * slot_size +
                           (row_warp * panels + first_panel) * kWarpSize + lane_index();
  Tile tile;
  Tiling{.block_m = uint32_t(params.block_m), .block_n = uint32_t(params.block_n), .m_step = 1}
      .place_in_group(stream_k.first_tile + index, params.group, params.group.count > 1, tile);
  pdl_wait_and_trigger();

  const WarpEpilogue<Config> epilogue(params.group, params.fp8_scales, tile, row_warp);
  float2 scales[kPanelsAtOnce];
#pragma unroll
  for (int at = 0; at < kPanelsAtOnce; ++at)
    scales[at] = epilogue.load_panel_scales(first_panel + at, lane_index());
  float sums[kPanelsAtOnce][4] = {};
#pragma unroll 1
  for (uint32_t first = 0; first < parts; first += kPartsAtOnce) {
    float4 loaded[kPartsAtOnce * kPanelsAtOnce] = {};
#pragma unroll
    for (int load = 0; load < kPartsAtOnce * kPanelsAtOnce; ++load) {
      const uint32_t part = first + load / kPanelsAtOnce, at = load % kPanelsAtOnce;
      if (part < parts && first_panel + at < panels) {
        loaded[load] = __ldcg(partials + part * slot_size + at * kWarpSize);
      }
    }
#pragma unroll
    for (int load = 0; load < kPartsAtOnce * kPanelsAtOnce; ++load) {
      float* sum = sums[load % kPanelsAtOnce];
      const float4& four = loaded[load];
      sum[0] += four.x, sum[1] += four.y, sum[2] += four.z, sum[3] += four.w;
    }
  }
#pragma unroll
  for (int at = 0; at < kPanelsAtOnce; ++at)
    epilogue.store(first_panel + at, sums[at], scales[at], lane_index());
}

extern "C" __global__ void __launch_bounds__(Config::kWarps* kWarpSize, 1)
    reduce(const __grid_constant__ Params params) {
  const uint32_t per_warp = ceil_div(params.block_m, kPanelsAtOnce * kPanelTokens);
  const uint32_t units = params.stream_k.tiles * params.block_n * Config::kMatrices / 16 * per_warp;
#pragma unroll 1
  for (uint32_t unit = blockIdx.x + warp_index() * gridDim.x; unit < units;
       unit += gridDim.x * Config::kWarps) {
    reduce_unit(params, unit);
  }
}
