// Stores straight from a warp's accumulators: to the output, or as stream-K's partial sums.
#pragma once

#include "epilogue/warp.cuh"
#include "stream_k/scheduler.cuh"

// The scales of the tokens in kPanels panels, spread over a warp's lanes.
template <typename Config, int kPanels = Config::kPanels>
class ScalesInLanes {
 public:
  DEVICE ScalesInLanes(const WarpEpilogue<Config>& epilogue, int first_panel = 0) {
    const int first = first_panel * kPanelTokens + lane_index();
#pragma unroll
    for (int at = 0; at < kRegisters; ++at) {
      scales_[at] = epilogue.load_token_scale(first + at * kWarpSize);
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
  static constexpr int kRegisters = kPerToken ? ceil_div(kPanels * kPanelTokens, kWarpSize) : 1;

  float scales_[kRegisters];
};

// A branch keeps the latencies of the panels around it from overlapping. So a group's tile skips
// panels only in runs of this many, and other tiles, which are nearly full, skip none.
constexpr int kUnbranchedPanels = 4;

template <typename Config>
DEVICE bool is_past_tile(int panel, int panels) {
  return Config::kForm != Form::dense && panel > 0 && panel % kUnbranchedPanels == 0 &&
         panel >= panels;
}

// `acc` has kPanels panels, of which the first is the tile's `first`, and `panels` have tokens.
template <int kPanels, int kDone = 0, typename Config>
DEVICE void store_panels(const float* acc, int first, int panels,
                         const WarpEpilogue<Config>& epilogue,
                         const ScalesInLanes<Config, kPanels>& scales, uint32_t lane) {
  constexpr int kLeft = kPanels - kDone,
                kAtOnce = kLeft < kUnbranchedPanels ? kLeft : kUnbranchedPanels;
  const auto scales_of = [&](int panel) { return scales.of_panel(panel); };
  epilogue.template store_several<kAtOnce>(kDone, acc + kDone * 4, scales_of, lane, first);
  if constexpr (kLeft > kAtOnce) {
    if (is_past_tile<Config>(kDone + kAtOnce, panels)) return;
    store_panels<kPanels, kDone + kAtOnce>(acc, first, panels, epilogue, scales, lane);
  }
}

template <typename Config>
DEVICE void store_directly(const typename Config::Accumulators& acc, const Work& work,
                           const WarpEpilogue<Config>& epilogue,
                           const ScalesInLanes<Config>& scales) {
  const uint32_t lane = fresh_thread_index() % kWarpSize;
  store_panels<Config::kPanels>(acc, 0, work.panels, epilogue, scales, lane);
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
