// Writes a finished tile to the output, or to stream-K's partial sums. Warps that split K first add
// up their sums in smem.
#pragma once

#include "epilogue/store.cuh"
#include "ring/config.cuh"

namespace ring {

template <typename Config>
struct Epilogues {
  WarpEpilogue<Config> of_row_tile[Config::kWarpRowTiles];
};

template <typename Config>
class TileWriter {
 public:
  using Accumulators = typename Config::Accumulators;

  DEVICE TileWriter(const typename Config::Params& params, const Work& work,
                    const Epilogues<Config>& epilogues)
      : params_(params), work_(work), epilogues_(epilogues.of_row_tile) {}

  DEVICE void store(const Accumulators& acc) const {
    if (is_streamed()) {
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel) {
        if (panel >= params_.streamed_panels) break;
#pragma unroll
        for (int index = 0; index < kRowTiles; ++index)
          store_partial(index, panel, acc[index] + panel * 4);
      }
      return;
    }
    store_from<0>(acc, ScalesInLanes<Config>(epilogues_[0]));
  }

  // Every warp leaves its sums in `buffer`, as [K warp][row warp][panel][row tile][lane]. The warps
  // that share rows then take the panels in turn, and add their parts in a fixed order.
  DEVICE void reduce_and_store(const Accumulators& acc, uint32_t buffer) const {
    constexpr int kSlotBytes = kWarpSize * 16, kPanelBytes = kRowTiles * kSlotBytes;
    constexpr int kWarpBytes = Config::kPanels * kPanelBytes,
                  kPartBytes = Config::kRowWarps * kWarpBytes;
    const uint32_t slots = buffer + row_warp_ * kWarpBytes + lane_ * 16;
    const uint32_t panels = is_streamed() ? params_.streamed_panels : work_.panels;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if (panel >= panels) break;
#pragma unroll
      for (int index = 0; index < kRowTiles; ++index) {
        st_shared_sums(slots + k_warp_ * kPartBytes + panel * kPanelBytes + index * kSlotBytes,
                       acc[index] + panel * 4);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (uint32_t panel = k_warp_; panel < panels; panel += Config::kKWarps) {
      const float2 token_scales = epilogues_[0].load_panel_scales(panel, lane_);
      float sums[kRowTiles][4] = {};
#pragma unroll
      for (int load = 0; load < Config::kKWarps * kRowTiles; ++load) {
        const int part = load / kRowTiles, index = load % kRowTiles;
        add_shared_sums(sums[index],
                        slots + part * kPartBytes + panel * kPanelBytes + index * kSlotBytes);
      }
#pragma unroll
      for (int index = 0; index < kRowTiles; ++index) {
        if (is_streamed()) {
          store_partial(index, panel, sums[index]);
        } else {
          epilogues_[index].store(panel, sums[index], token_scales, lane_);
        }
      }
    }
    // The next tile's copies overwrite the buffer.
    __syncthreads();
  }

 private:
  static constexpr int kRowTiles = Config::kWarpRowTiles;

  template <int kFirst>
  DEVICE void store_from(const Accumulators& acc, const ScalesInLanes<Config>& scales) const {
    constexpr int kLeft = Config::kPanels - kFirst, kAtOnce = kLeft < 4 ? kLeft : 4;
    const auto scales_of = [&](int panel) { return scales.of_panel(panel); };
#pragma unroll
    for (int index = 0; index < kRowTiles; ++index) {
      epilogues_[index].template store_several<kAtOnce>(kFirst, acc[index] + kFirst * 4, scales_of,
                                                        lane_);
    }
    if constexpr (kLeft > kAtOnce) {
      if (kFirst + kAtOnce < work_.panels) store_from<kFirst + kAtOnce>(acc, scales);
    }
  }

  DEVICE bool is_streamed() const { return Config::kCanStream && work_.slot >= 0; }

  DEVICE void store_partial(int row_tile, int panel, const float* four) const {
    const uint32_t rows = work_.slot * Config::kRowTiles + row_warp_ * kRowTiles + row_tile;
    float4* place =
        params_.stream_k.partials + (rows * params_.streamed_panels + panel) * kWarpSize;
    __stcg(place + lane_, make_float4(four[0], four[1], four[2], four[3]));
  }

  const typename Config::Params& params_;
  const Work& work_;
  const WarpEpilogue<Config>* const epilogues_;
  const uint32_t lane_ = fresh_thread_index() % kWarpSize;
  const uint32_t row_warp_ = fresh_thread_index() / kWarpSize % Config::kRowWarps;
  const uint32_t k_warp_ = fresh_thread_index() / kWarpSize / Config::kRowWarps;
};

}  // namespace ring
