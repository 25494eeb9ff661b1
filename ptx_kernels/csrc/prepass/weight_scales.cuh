// Finds the power of two by which FP8 divides each weight row, from the row's largest block scale.
#pragma once

#include "prepass/params.cuh"

// The upper byte of one half of the result has the largest magnitude among a lane's scales of one
// run. e4m3 bytes order as the upper bytes of fp16 values do. Those that then read as NaN are all
// 256 or more, and so get the same exponent as a NaN does.
DEVICE uint32_t largest_in_run(const Vector (&words)[kLaneWords], int run) {
  uint32_t pair = 0;
#pragma unroll
  for (const Vector& word : words) {
    pair = max_xorsign_abs_nan_x2<Format::fp16>(pair, word[run]);
    pair = max_xorsign_abs_nan_x2<Format::fp16>(pair, word[run] << 8);
  }
  return pair;
}

// Lane 8a + r returns the largest scale of row r in run a, over all four lanes that read that row.
DEVICE uint32_t largest_in_span(const Vector (&words)[kLaneWords]) {
  uint32_t pairs[2];
#pragma unroll
  for (int at = 0; at < 2; ++at) {
    const uint32_t even = largest_in_run(words, at * 2), odd = largest_in_run(words, at * 2 + 1);
    pairs[at] = max_xorsign_abs_nan_x2<Format::fp16>(__byte_perm(even, odd, 0x5410),
                                                     __byte_perm(even, odd, 0x7632));
  }
  const bool is_upper = lane_index() & 16;
  uint32_t pair = max_xorsign_abs_nan_x2<Format::fp16>(
      is_upper ? pairs[1] : pairs[0],
      __shfl_xor_sync(kAllLanes, is_upper ? pairs[0] : pairs[1], 16));
  pair = max_xorsign_abs_nan_x2<Format::fp16>(pair, __shfl_xor_sync(kAllLanes, pair, 8));
  return pair >> (lane_index() & 8 ? 24 : 8) & 0x7F;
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
#pragma unroll
  for (int at = 0; at < kLaneWords; ++at) {
    // An atom's last two scales may be padding.
    const uint32_t mask = first_k(at) + kPieceK < group.k ? 0xFFFFFFFF : 0xFFFF;
    for (uint32_t& word : words[at]) word &= mask;
  }
  __shared__ uint32_t of_warp[kMostWarps][kWarpSize];
  const int warp = warp_index(), row = first_row + lane_index() / 8 * 32;
  of_warp[warp][lane_index()] = largest_in_span(words);
  __syncthreads();
  if (span.row >= record.combs || span.index > 0 || row >= group.n) return;
  uint32_t largest = 0;
#pragma unroll 4
  for (int other = 0; other < record.spans; ++other) {
    largest = max(largest, of_warp[warp + other][lane_index()]);
  }
  record.fp8_scales.of_weight_row(group, which, matrix, row) =
      power_of_two(weight_row_exponent(cvt_f32_f16(cvt_f16x2_e4m3x2(largest))));
}
