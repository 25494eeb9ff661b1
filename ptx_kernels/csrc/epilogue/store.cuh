// Stores straight from a warp's accumulators: to the output, or as stream-K's partial sums.
#pragma once

#include "epilogue/warp.cuh"
#include "stream_k/scheduler.cuh"

// The scales of all tokens of a tile, spread over a warp's lanes.
template <typename Config>
class ScalesInLanes {
 public:
  DEVICE ScalesInLanes(const WarpEpilogue<Config>& epilogue) {
#pragma unroll
    for (int at = 0; at < kRegisters; ++at) {
      scales_[at] = epilogue.load_token_scale(at * kWarpSize + lane_index());
    }
  }

  DEVICE void publish(uint32_t) {}

  DEVICE float2 of_panel(int panel) const {
    if constexpr (!kPerToken) return {scales_[0], scales_[0]};
    const int lane = panel % 4 * kPanelTokens + lane_index() % 4 * 2;
    const float held = scales_[panel / 4];
    return {__shfl_sync(kAllLanes, held, lane), __shfl_sync(kAllLanes, held, lane + 1)};
  }

 private:
  static constexpr bool kPerToken = WarpEpilogue<Config>::kScalePerToken;
  static constexpr int kRegisters = kPerToken ? ceil_div(Config::kBlockM, kWarpSize) : 1;

  float scales_[kRegisters];
};

template <typename Config>
DEVICE void store_directly(const typename Config::Accumulators& acc, const Work& work,
                           const WarpEpilogue<Config>& epilogue,
                           const ScalesInLanes<Config>& scales) {
  const uint32_t lane = fresh_thread_index() % kWarpSize;
#pragma unroll
  for (int panel = 0; panel < Config::kPanels; ++panel) {
    if (Config::kForm != Form::dense && panel >= work.panels) break;
    epilogue.store(panel, acc + panel * 4, scales.of_panel(panel), lane);
  }
  // Without this, ptxas takes the next main loop to be divergent, and gives up uniform registers.
  __syncwarp();
}

template <typename Config>
DEVICE void store_partials(const typename Config::Accumulators& acc, const Work& work,
                           const StreamK& stream_k) {
  const uint32_t thread = fresh_thread_index(), warp = thread / kWarpSize;
  float4* partials = stream_k.partials + thread % kWarpSize +
                     (work.slot * Config::kRowWarps + warp) * (Config::kPanels * kWarpSize);
#pragma unroll
  for (int panel = 0; panel < Config::kPanels; ++panel) {
    const float* four = acc + panel * 4;
    __stcg(partials + panel * kWarpSize, make_float4(four[0], four[1], four[2], four[3]));
  }
}
