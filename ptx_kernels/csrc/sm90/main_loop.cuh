// The consumers' loop over K: weights are decoded in registers and are wgmma's A; tokens are its N.
#pragma once

#include "ptx/wgmma.cuh"
#include "sm90/work.cuh"

using Sums = float[kSlabs][kTokens / 2];

// A warp owns consecutive output columns, in blocks of 8. Of each slab it holds two halves of 8
// weight rows: two blocks, or in a dual product one block's gate and up rows.
constexpr int kWarpBlocks = kSlabs * 2 / kMatrices;
constexpr int kWarpColumns = kWarpBlocks * 8;

DEVICE constexpr int block_of(int slab, int half) { return kDual ? slab : slab * 2 + half; }
DEVICE constexpr int matrix_of(int half) { return kDual ? half : 0; }

// This lane's piece of each of its rows, for one stage.
struct PackedWeights {
  uint32_t words[kSlabs][2][4];
  uint32_t scales[kSlabs][2];
};

class WeightReader {
 public:
  DEVICE WeightReader(const Tile& tile, int warp, int k) {
    const uint32_t piece = lane_index() % kPieces;
    const uint32_t column = warp * kWarpColumns + lane_index() / kPieces;
    const uint32_t row = uint32_t(tile.first_column) % kAtomRows + column;
    words_at_ = Stage::kWeightsAt + column * kPackedRowBytes + piece * 16;
    scales_at_ = Stage::kScalesAt + row / kAtomRows * kStageAtomBytes + offset_in_atom(row) +
                 piece / 2 * kAtomBytes + piece % 2 * 2;
    steps_ = ceil_div(k - piece * kPieceDepth, kStageDepth);
    // Stops ptxas from working these out again in every stage.
    words_at_ = __shfl_sync(kAllLanes, words_at_, lane_index());
    scales_at_ = __shfl_sync(kAllLanes, scales_at_, lane_index());
    steps_ = __shfl_sync(kAllLanes, steps_, lane_index());
  }

  DEVICE PackedWeights read(uint32_t stage, int step) const {
    PackedWeights weights;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int rows_on = block_of(slab, half) * 8, which = matrix_of(half);
        load_shared(weights.words[slab][half],
                    stage + words_at_ + (which * kColumns + rows_on) * kPackedRowBytes);
        const uint32_t bytes = load_shared_u16(stage + scales_at_ + offset_in_atom(rows_on) +
                                               which * kWeightAtomRows * kStageAtomBytes);
        // Past K the codes are zero, but the scales may be NaN.
        weights.scales[slab][half] = decode_scales<kMmaFormat>(step < steps_ ? bytes : 0);
      }
    }
    return weights;
  }

 private:
  uint32_t words_at_, scales_at_;
  int steps_;
};

// One batch of MMAs runs while the next is decoded.
constexpr int kBatchWords = 2;
using Fragments = uint32_t[kSlabs][kBatchWords * 2][4];

DEVICE void decode_batch(Fragments& fragments, const PackedWeights& weights, int first_word) {
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
    for (int index = 0; index < kBatchWords * 2; ++index) {
      const int word = first_word + index / 2, half = index % 2;
      uint32_t pairs[4];
      decode_word<kMmaFormat>(pairs, weights.words[slab][half][word],
                              broadcast_half(weights.scales[slab][half], word / 2));
#pragma unroll
      for (int p = 0; p < 4; ++p) {
        pin_register(fragments[slab][index / 2 * 2 + p / 2][p % 2 * 2 + half] = pairs[p]);
      }
    }
  }
}

template <int kWidth>
DEVICE void multiply_batch(Sums& sums, const Fragments& fragments, uint64_t panels,
                           int first_word) {
  wgmma_fence();
#pragma unroll
  for (int index = 0; index < kBatchWords * 2; ++index) {
    const int slice = first_word * 2 + index;  // Of 16 values of K.
    const uint64_t tile =
        advance_descriptor(panels, slice / 4 * (kPanelBytes / 2) + slice % 4 * 32);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      Wgmma<kWidth>::template run<kMmaFormat>(sums[slab], fragments[slab][index], tile);
    }
  }
  wgmma_commit();
}

// Runs the narrowest MMA that covers `tokens`. The choice is made for every batch, because ptxas
// runs out of registers if each width has a loop of its own.
template <int kFewest = 1, int kMost = kTokens / kTokenStep>
DEVICE void multiply_narrowest(uint32_t tokens, Sums& sums, const Fragments& fragments,
                               uint64_t panels, int first_word) {
  constexpr int kMiddle = (kFewest + kMost) / 2;
  if constexpr (kFewest == kMost) {
    multiply_batch<kMost * kTokenStep>(sums, fragments, panels, first_word);
  } else if (tokens <= kMiddle * kTokenStep) {
    multiply_narrowest<kFewest, kMiddle>(tokens, sums, fragments, panels, first_word);
  } else {
    multiply_narrowest<kMiddle + 1, kMost>(tokens, sums, fragments, panels, first_word);
  }
}

// Adds this block's part of K to `sums`.
DEVICE void accumulate(Sums& sums, const Work& work, const WeightReader& reader, Shared shared,
                       Ring& ring) {
  Fragments fragments[2];
  uint32_t previous_empty = 0;
#pragma unroll 1
  for (int step = work.step_begin; step < work.step_end; ++step, ring.advance()) {
    mbarrier_wait(shared.full(ring.stage), ring.parity);
    const uint32_t stage = shared.stage(ring.stage);
    const PackedWeights weights = reader.read(stage, step);
    const uint64_t panels = swizzled_tile_descriptor<kPanelBytes>(stage + Stage::kPanelsAt);
#pragma unroll
    for (int batch = 0; batch < 4 / kBatchWords; ++batch) {
      decode_batch(fragments[batch % 2], weights, batch * kBatchWords);
      multiply_narrowest(work.panels * kPanelTokens, sums, fragments[batch % 2], panels,
                         batch * kBatchWords);
      wgmma_wait<1>();
      if (batch == 0 && step > work.step_begin && lane_index() == 0)
        mbarrier_arrive(previous_empty);
    }
    previous_empty = shared.empty(ring.stage);
  }
  wgmma_wait<0>();
  if (work.step_end > work.step_begin && lane_index() == 0) mbarrier_arrive(previous_empty);
#pragma unroll
  for (int index = 0; index < kSlabs * kTokens / 2; ++index) {
    pin_register(sums[index % kSlabs][index / kSlabs]);
  }
}
