// A transposition between lanes and registers, by shuffles.
#pragma once

#include "common/base.cuh"

// Among kCount lanes that lie kLaneStep apart, the i-th gets register i of each.
template <int kLaneStep, int kCount>
DEVICE void transpose_across_lanes(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
    const bool upper = lane_index() & distance * kLaneStep;
#pragma unroll
    for (int low = 0; low < kCount; ++low) {
      if (low & distance) continue;
      uint32_t &first = values[low], &second = values[low + distance];
      const uint32_t sent = upper ? first : second;
      const uint32_t other = __shfl_xor_sync(kAllLanes, sent, distance * kLaneStep);
      first = upper ? other : first;
      second = upper ? second : other;
    }
  }
}
