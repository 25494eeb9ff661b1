// The scales of all tokens of a tile. They load before the main loop, which hides the latency.
#pragma once

#include "epilogue/store.cuh"
#include "wgmma/config.cuh"

namespace wgmma {

// Like ScalesInLanes, but each warpgroup passes the scales through smem, where one load does the
// work of four shuffles. The table is [pair of panels][lane % 4][panel of the pair][token of the
// lane's two].
template <typename Config>
class ScalesInSmem {
 public:
  DEVICE ScalesInSmem(const WarpEpilogue<Config>& epilogue, Smem<Config> smem)
      : table_(smem.token_scales()) {
    const int first = fresh_thread_index() % kWarpgroupThreads;
#pragma unroll
    for (int at = 0; at < kRegisters; ++at) {
      scales_[at] = epilogue.load_token_scale(at * kWarpgroupThreads + first);
    }
  }

  // A barrier of the warpgroup must follow, and another after the last `of_panel`.
  DEVICE void publish(uint32_t thread) {
    static_assert(Config::kRowWarpgroups * Config::kBlockM * 4 <= kTokenScalesBytes);
    static_assert(Config::kPanels % 2 == 0);
    const uint32_t first = thread % kWarpgroupThreads;
    const uint32_t place = (first & ~0b1110) + (first & 0b0110) * 2 + (first & 0b1000) / 4;
    table_ += thread / kWarpgroupThreads * Config::kBlockM * 4;
#pragma unroll
    for (int at = 0; at < kRegisters; ++at) {
      if (at * kWarpgroupThreads + first >= Config::kBlockM) continue;
      st_shared_u32(table_ + (at * kWarpgroupThreads + place) * 4, __float_as_uint(scales_[at]));
    }
    table_ += thread % 4 * 16;
  }

  // Panels are taken in order, so the next pair's scales load ahead.
  DEVICE float2 of_panel(int panel) {
    const int pair = panel / 2;
    if (panel == 0) ld_shared_v4(loaded_[0], table_);
    if (panel % 2 == 0 && panel + 2 < Config::kPanels) {
      ld_shared_v4(loaded_[(pair + 1) % 2], table_ + (pair + 1) * 2 * kPanelTokens * 4);
    }
    const uint32_t* two = loaded_[pair % 2] + panel % 2 * 2;
    return {__uint_as_float(two[0]), __uint_as_float(two[1])};
  }

 private:
  static constexpr int kRegisters = ceil_div(Config::kBlockM, kWarpgroupThreads);

  uint32_t table_, loaded_[2][4];
  float scales_[kRegisters];
};

// Only FP8 tiles take the faster way. Their main loop is short, so the epilogue matters most there.
template <typename Config>
DEVICE auto load_token_scales(const WarpEpilogue<Config>& epilogue, Smem<Config> smem) {
  if constexpr (Config::kFp8 && Config::kStagingTokens > 0) {
    return ScalesInSmem<Config>(epilogue, smem);
  } else {
    return ScalesInLanes<Config>(epilogue);
  }
}

}  // namespace wgmma
