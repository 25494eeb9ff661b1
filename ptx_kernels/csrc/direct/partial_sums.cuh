// The warps' sums in shared memory, [warp][token][comb][row].
#pragma once

#include "direct/config.cuh"

namespace direct {

template <typename Config>
class PartialSums {
 public:
  DEVICE explicit PartialSums(float* values) : values_(values) {}

  DEVICE void store(int warp, const typename Config::Accumulators& acc, int tokens) const {
#pragma unroll
    for (int index = 0; index < Config::kPanels * 2; ++index) {
      const int token = index / 2 * kPanelTokens + lane_index() % 4 * 2 + index % 2;
      if (token >= tokens) break;
#pragma unroll
      for (int run = 0; run < Config::kRuns; ++run) {
        at(warp, token, run * 8 + lane_index() / 4) =
            acc[run / 4][run / 2 % 2][index / 2][run % 2 * 2 + index % 2];
      }
    }
  }

  DEVICE float total(int token, int comb) const {
    float sum = 0.0f;
#pragma unroll
    for (int warp = 0; warp < Config::kWarps; ++warp)
      sum += at(warp, token, comb * kCombRows + lane_index());
    return sum;
  }

 private:
  // The padding spreads a warp's stores over the banks.
  static constexpr int kPitch = Config::kCombs * kCombRows + 4;
  static_assert(Config::kWarps * Config::kBlockM * kPitch * sizeof(float) == Config::kSmemBytes);

  DEVICE float& at(int warp, int token, int row) const {
    return values_[(warp * Config::kBlockM + token) * kPitch + row];
  }

  float* values_;
};

}  // namespace direct
