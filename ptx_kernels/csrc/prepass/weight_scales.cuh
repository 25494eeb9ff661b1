// Finds the power of two by which FP8 divides each weight row, from the row's largest block scale.
#pragma once

#include "prepass/params.cuh"

// For each lane, the largest `own` that any warp of its comb has in that lane.
DEVICE uint32_t largest_in_comb(uint32_t own, Span span, uint32_t spans) {
  __shared__ uint32_t of_warp[kMostWarps][kWarpSize];
  const int warp = warp_index();
  of_warp[warp][lane_index()] = own;
  __syncthreads();
#pragma unroll 1
  for (uint32_t other = 0; other < spans; ++other) {
    own = max(own, of_warp[warp - span.index + other][lane_index()]);
  }
  return own;
}

// Weight scales are scanned a comb of 32 rows at a time, which `span.row` counts.
// Lane 8a + r reads, in every fourth atom from a on, the 16 bytes
// that hold row r of each of the comb's four runs.
DEVICE void find_weight_row_scales(const Record& record, uint32_t cta) {
  const Group& group = record.group;
  const Span span(record, cta);
  const uint32_t per_matrix = ceil_div(group.n, kAtomRows) * (kAtomRows / kCombRows);
  const uint32_t comb = span.row % per_matrix, matrix = span.row / per_matrix % group.count;
  const uint32_t which = span.row / per_matrix / group.count;
  const uint32_t first_row = comb / 4 * kAtomRows + comb % 4 * 8 + lane_index() % 8;
  const uint8_t* scales =
      atoms_of_row(group.weights(which).scales, group.n, group.k, matrix, first_row) +
      offset_in_atom(first_row);

  const auto first_k = [&](int at) {
    return ((span.index * kLaneWords + at) * 4 + lane_index() / 8) * kAtomK;
  };
  // The launch before may still be running, as the sort of an MoE layer is.
  const uint32_t early = lane_index() % 8;
  if (early < kLaneWords && first_k(early) < group.k && span.row < record.combs) {
    GlobalAddress(scales + first_k(early) / kAtomK * kAtomBytes).prefetch();
  }
  if constexpr (!kWaitsFirst) pdl_wait_and_trigger();
  Vector words[kLaneWords] = {};
#pragma unroll
  for (int at = 0; at < kLaneWords; ++at) {
    if (first_k(at) >= group.k || span.row >= record.combs) continue;
    GlobalAddress(scales + first_k(at) / kAtomK * kAtomBytes).load(words[at]);
  }
  uint32_t own = 0;
#pragma unroll
  for (int run = 0; run < 4; ++run) {
    uint32_t pair = 0;
#pragma unroll
    for (int at = 0; at < kLaneWords; ++at) {
      // An atom's last two scales may be padding.
      const uint32_t second = first_k(at) + kPieceK < group.k ? words[at][run] >> 16 : 0;
      pair = max_xorsign_abs_nan_x2<Format::fp16>(pair, cvt_f16x2_e4m3x2(words[at][run]));
      pair = max_xorsign_abs_nan_x2<Format::fp16>(pair, cvt_f16x2_e4m3x2(second));
    }
    uint32_t largest = larger_magnitude(pair);
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 8));
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 16));
    if (lane_index() / 8 == run) own = largest;
  }
  const float largest = cvt_f32_f16(largest_in_comb(own, span, record.spans));
  const int row = first_row + lane_index() / 8 * 32;
  if (span.row < record.combs && span.index == 0 && row < group.n) {
    record.fp8_scales.of_weight_row(group, which, matrix, row) =
        power_of_two(weight_row_exponent(largest));
  }
}
