// The input scales of the projections that read one input: gate and up, for every expert.
//
// The largest is the input's global scale. Kernels find it themselves, since a launch of torch's
// for that would take longer than quantizing a few tokens.
#pragma once

#include "ptx/floats.cuh"
#include "ptx/global.cuh"

struct InputScales {
  const float* values[2];
  int64_t counts[2];

  // Brings the first 256 scales of each projection into L2.
  DEVICE void prefetch() const {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      if (lane_index() * 8 < counts[which])
        GlobalAddress(values[which] + lane_index() * 8).prefetch();
    }
  }

  // All lanes call this. The bits of positive scales order as integers do. If all are negative,
  // so is the result, which the quantizer turns into NaN.
  template <bool kFromL2 = false>
  DEVICE float largest() const {
    constexpr int kLoadsInFlight = 4;
    int largest = __float_as_int(-0.0f);
    const int count = max(int(counts[0]), int(counts[1]));
#pragma unroll 1
    for (int first = lane_index(); first < count; first += kLoadsInFlight * kWarpSize) {
#pragma unroll
      for (int load = 0; load < 2 * kLoadsInFlight; ++load) {
        const int at = first + load / 2 * kWarpSize;
        const float scale =
            at < int(counts[load % 2]) ? load_value<kFromL2>(values[load % 2] + at) : -0.0f;
        largest = max(largest, __float_as_int(scale));
      }
    }
    return __int_as_float(__reduce_max_sync(kAllLanes, largest));
  }
};
