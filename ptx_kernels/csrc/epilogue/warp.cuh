// From a warp's accumulators to output values, one panel at a time.
//
// Of a panel, lane 4g + t holds acc[2h + e]: row g of half h, times token 2t + e.
#pragma once

#include "dequantize/e2m1.cuh"
#include "dequantize/fp8.cuh"
#include "epilogue/elementwise.cuh"
#include "ptx/global.cuh"
#include "ptx/mma.cuh"

template <typename Config>
class WarpEpilogue {
 public:
  // A warp's output is one or two runs of 8 columns.
  static constexpr int kRuns = 2 / Config::kMatrices;
  static constexpr bool kScalePerToken = Config::kFp8 || Config::kARowScales;

  // Loads the channels. The GEMM does so before its main loop, which hides the latency.
  DEVICE WarpEpilogue(const Group& group, const Fp8Scales& fp8_scales, const Tile& tile,
                      int row_warp)
      : group_(group),
        fp8_scales_(fp8_scales),
        tile_(tile),
        first_column_(tile.first_column + row_warp * kRuns * 8) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int which = Config::kGated ? half : 0;
      const int column = first_column_ + (Config::kGated ? 0 : half * 8) + lane_index() / 4;
      channels_[half] = Finish::load_channel(group, tile, which, column);
      if (Config::kFp8 && column < group.n) {
        fp8_row_scales[half] = fp8_scales.of_weight_row(group, which, tile.matrix, column);
      }
    }
    // In the loop above, this would make the second half's loads wait for the first's.
    if constexpr (Config::kFp8) {
      channels_[0].scale *= fp8_row_scales[0];
      channels_[1].scale *= fp8_row_scales[1];
    }
    if constexpr (!kScalePerToken) shared_scale_ = Finish::load_token_scale(group, tile, 0);
  }

  float fp8_row_scales[2] = {1.0f, 1.0f};

  // `token` counts from the tile's first, and may lie past its last.
  DEVICE float load_token_scale(int token) const {
    if constexpr (!kScalePerToken) return shared_scale_;
    if (tile_.is_zero) return 1.0f;
    int row = min(tile_.first_token + token, tile_.token_end - 1);
    if constexpr (Config::kGathered) row = group_.source_of(row);
    if constexpr (Config::kFp8) return fp8_scales_.of_token(group_, tile_.batch, row);
    return group_.a.global_scale_of(tile_.batch, row);
  }

  DEVICE float2 load_panel_scales(int panel, uint32_t lane) const {
    const int token = panel * kPanelTokens + lane % 4 * 2;
    return {load_token_scale(token), load_token_scale(token + 1)};
  }

  // For each run, this lane's two tokens of its column, rounded to 16 bits.
  DEVICE void to_pairs(uint32_t* pairs, const float* acc, float2 token_scales) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      pairs[run] = cvt_rn_x2<Config::kOutFormat>(value(acc, run, token_scales.x),
                                                 value(acc + 1, run, token_scales.y));
    }
  }

  // Writes a panel straight from registers. All lanes call it together.
  DEVICE void store(int panel, const float* acc, float2 token_scales, uint32_t lane) const {
    const int g = lane / 4, t = lane % 4;
    const int first_token = tile_.first_token + panel * kPanelTokens;
    if constexpr (Config::kWideStores) {
      const auto bits = row_piece(acc, token_scales, lane);
      store_if_inside(first_token + g, piece_column(lane), bits);
    } else {
#pragma unroll
      for (int index = 0; index < kRuns * 2; ++index) {
        const int run = index / 2, e = index % 2;
        const float result = value(acc + e, run, e ? token_scales.y : token_scales.x);
        const int token = first_token + t * 2 + e, column = run * 8 + g;
        if constexpr (Config::kOutFormat == Format::fp32) {
          store_if_inside(token, column, result);
        } else {
          store_if_inside(token, column, uint16_t(cvt_rn_x2<Config::kOutFormat>(result, result)));
        }
      }
    }
  }

  // Writes the kPanels panels of `acc`, from `first_panel` on. `scales_of(panel)` gives their token
  // scales. Panels are counted after the tile's first `skipped`.
  // Wide stores have no branch between them here, so that their shuffles' latencies overlap.
  template <int kPanels, typename ScalesOf>
  DEVICE void store_several(int first_panel, const float* acc, ScalesOf scales_of, uint32_t lane,
                            int skipped = 0) const {
    const int token = tile_.first_token + skipped * kPanelTokens + lane / 4;
    const int column = first_column_ + piece_column(lane);
    const int tokens_left = column < group_.n ? tile_.token_end - token : 0;
    const GlobalAddress start = Finish::address(group_, tile_, token, column);
#pragma unroll
    for (int panel = first_panel; panel < first_panel + kPanels; ++panel) {
      const float* four = acc + (panel - first_panel) * 4;
      if constexpr (Config::kWideStores) {
        const uint64_t offset = uint64_t{uint32_t(group_.n)} * (panel * kPanelTokens * 2);
        (start + offset)
            .store_if(panel * kPanelTokens < tokens_left, row_piece(four, scales_of(panel), lane));
      } else {
        store(skipped + panel, four, scales_of(panel), lane);
      }
    }
  }

 private:
  using Finish = Epilogue<Config>;

  // Transposes a panel, so that lane 4g + t has adjacent values of token g, from `piece_column` on.
  DEVICE auto row_piece(const float* acc, float2 token_scales, uint32_t lane) const {
    uint32_t pairs[kRuns];
    to_pairs(pairs, acc, token_scales);
#pragma unroll
    for (uint32_t& pair : pairs) pair = movmatrix_trans(pair);
    if constexpr (kRuns == 1) {
      return pairs[0];
    } else {
      // Neighbours swap a pair, so that one instruction writes whole 32-byte sectors.
      const int t = lane % 4;
      const uint32_t other = __shfl_xor_sync(kAllLanes, t % 2 ? pairs[0] : pairs[1], 1);
      return t % 2 ? uint2{other, pairs[1]} : uint2{pairs[0], other};
    }
  }

  static DEVICE int piece_column(uint32_t lane) {
    const int t = lane % 4;
    return kRuns == 1 ? t * 2 : t % 2 * 8 + t / 2 * 4;
  }

  // `acc` points to one token's accumulator in the first half.
  DEVICE float value(const float* acc, int run, float token_scale) const {
    return Finish::activated(group_, Finish::affine(acc[run * 2], token_scale, channels_[run]),
                             Finish::affine(acc[2], token_scale, channels_[1]));
  }

  template <typename Bits>
  DEVICE void store_if_inside(int token, int column, Bits bits) const {
    column += first_column_;
    if (token < tile_.token_end && column < group_.n) {
      *reinterpret_cast<Bits*>(Finish::address(group_, tile_, token, column)) = bits;
    }
  }

  const Group& group_;
  const Fp8Scales& fp8_scales_;
  const Tile& tile_;
  const int first_column_;
  Channel channels_[2];
  float shared_scale_ = 1.0f;
};
