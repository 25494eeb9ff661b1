// Writes the tokens as the GEMM's MMAs read them: 16-bit or e4m3 rows, padded with zeros to whole
// blocks of 128, and permuted as wgmma/converter.cuh describes if the GEMM asks for that.
//
// A lane takes words of 8 values. For FP8 the warps of a token share a CTA, and find its scale.
#pragma once

#include "common/transpose.cuh"
#include "prepass/params.cuh"

// A lane's words as 16-bit pairs, in order. NVFP4 values come out kDequantGain times too small.
DEVICE void load_words(Vector (&words)[kLaneWords], const Record& record, Span span, int batch,
                       int token) {
  const Group& group = record.group;
  // In each 16 lanes, lane 4w + t takes word w of piece t, so that the four pieces meet in a quad.
  const uint32_t lane = lane_index();
  const uint32_t own = kPermuted ? lane / 16 * 16 + lane % 4 * 4 + lane / 4 % 4 : lane;
  const uint32_t row_words = uint32_t(group.k) / 8;
  const uint32_t first = span.index * kSpanWords + own;
  const int words_left = span.row < record.rows ? row_words - first : 0;
  if constexpr (kAFormat != Format::fp4) {
    const GlobalAddress values(group.a.data + (uint64_t{span.row} * row_words + first) * 16);
#pragma unroll
    for (int at = 0; at < kLaneWords; ++at) {
      if (at * kWarpSize >= words_left) continue;
      const GlobalAddress word = values + at * kWarpSize * 16;
      kReadsLast ? word.load_last(words[at]) : word.load(words[at]);
    }
  } else {
    const int64_t row = int64_t{batch} * record.a_matrix_rows + token;
    const GlobalAddress first_codes(group.a.data + (row * row_words + first) * 4);
    const GlobalAddress first_scales(atoms_of_row(group.a.scales, group.m, group.k, batch, token) +
                                     first / 8 * kAtomBytes + offset_in_atom(token) + own / 2 % 4);
    uint32_t codes[kLaneWords] = {}, scales[kLaneWords] = {};
#pragma unroll
    for (int at = 0; at < kLaneWords; ++at) {
      if (at * kWarpSize >= words_left) continue;
      codes[at] = (first_codes + at * kWarpSize * 4).load_u32();
      scales[at] = (first_scales + at * kWarpSize / 8 * kAtomBytes).load_u8();
    }
#pragma unroll
    for (int at = 0; at < kLaneWords; ++at) {
      uint32_t pairs[4];
      const uint32_t scale = broadcast_half(dequantize_scales<kHalfFormat>(scales[at]), false);
      dequantize_word<kHalfFormat>(pairs, codes[at], scale);
      pair_in_order(words[at], pairs);
    }
  }
}

DEVICE uint4 as_16_bit_chunk(const Vector& word) {
  if constexpr (!kPermuted) return {word[0], word[1], word[2], word[3]};
  uint32_t pairs[4];
  pair_like_codes(pairs, word);
  transpose_across_lanes<1>(pairs);
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Permuted, an FP8 MMA covers word w of all four pieces: first their values 0 to 3, then their
// values 4 to 7.
DEVICE uint2 as_fp8_chunk(const Vector& word, float factor) {
  const auto at = [&](int index) { return value_at<kHalfFormat>(&word, index) * factor; };
  const uint32_t low = cvt_e4m3x4(at(0), at(1), at(2), at(3));
  const uint32_t high = cvt_e4m3x4(at(4), at(5), at(6), at(7));
  if constexpr (!kPermuted) return {low, high};
  const bool odd = lane_index() % 2;
  const uint32_t other = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
  return odd ? uint2{other, high} : uint2{low, other};
}

// The token's amax, over all of its warps.
DEVICE float largest_magnitude(const Vector (&words)[kLaneWords], Span span, uint32_t spans) {
  __shared__ uint32_t of_warp[kMostWarps];
  uint32_t pair = words[0][0];
#pragma unroll
  for (int at = 1; at < kLaneWords * 4; ++at) {
    pair = max_xorsign_abs_nan_x2<kHalfFormat>(pair, words[at / 4][at % 4]);
  }
  uint32_t bits = __reduce_max_sync(kAllLanes, larger_magnitude(pair));
  if (spans > 1) {
    const uint32_t warp = threadIdx.x / kWarpSize, lane = lane_index();
    if (lane == 0) of_warp[warp] = bits;
    __syncthreads();
    bits = __reduce_max_sync(kAllLanes, of_warp[warp - span.index + min(lane, spans - 1)]);
  }
  return kHalfFormat == Format::fp16 ? cvt_f32_f16(bits) : cvt_f32_bf16(bits);
}

DEVICE void convert_tokens(const Record& record, uint32_t cta) {
  const Group& group = record.group;
  const Span span(record, cta);
  // 16-bit matrices have no rows between them, so they count as one.
  const int batch = kAFormat != Format::fp4 || span.row < group.m ? 0 : span.row / group.m;
  const int token = span.row - batch * group.m;
  if constexpr (!kWaitsFirst) pdl_wait_and_trigger();
  Vector words[kLaneWords] = {};
  load_words(words, record, span, batch, token);

  float factor = 1.0f;
  if constexpr (kFp8) {
    const float amax = largest_magnitude(words, span, record.spans);
    factor = power_of_two(-token_exponent(amax));
    if (span.row < record.rows && span.index == 0 && lane_index() == 0) {
      // e4m3 has no infinity, so a token that is not finite gets NaN for its scale.
      float scale = power_of_two(token_exponent(amax)) + (amax - amax);
      if constexpr (kAFormat == Format::fp4) {
        scale *= kDequantGain * group.a.global_scale_of(batch, token);
      }
      record.fp8_scales.of_token(group, batch, token) = scale;
    }
  }

  const uint32_t lane = lane_index(), row_chunks = round_up(group.k, 128) / 8;
  const uint32_t own = kFp8 && kPermuted ? lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 : lane;
  constexpr int kChunkBytes = kFp8 ? 8 : 16;
  const uint32_t first = span.index * kSpanWords + own;
  const int chunks_left = span.row < record.rows ? row_chunks - first : 0;
  const GlobalAddress chunks(record.tokens +
                             (uint64_t{span.row} * row_chunks + first) * kChunkBytes);
#pragma unroll
  for (int at = 0; at < kLaneWords; ++at) {
    const GlobalAddress place = chunks + at * kWarpSize * kChunkBytes;
    if constexpr (kFp8) {
      const uint2 bytes = as_fp8_chunk(words[at], factor);
      if (at * kWarpSize < chunks_left) place.store(bytes);
    } else {
      const uint4 bytes = as_16_bit_chunk(words[at]);
      if (at * kWarpSize < chunks_left) place.store(bytes);
    }
  }
}
