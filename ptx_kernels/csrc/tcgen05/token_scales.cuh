// With kSwapAb, the warp that brings the tokens' scales into the stages.
//
// A tile may start at any token, and TMA could only copy whole atoms. So each lane loads the scales
// of its own tokens, and stores them as its line of new atoms whose first row is the tile's.
#pragma once

#include "ptx/shared.cuh"
#include "tcgen05/layout.cuh"

namespace tcgen05 {

// Lane j has tokens j, j + 32 and so on of the tile. A word is a token's four scales for one MMA.
template <typename Config>
class TokenScaleGather {
 public:
  static constexpr int kLaneTokens = ceil_div(Config::kBlockM, kWarpSize);
  // A load takes longer than a stage does, so the loads of this many stages are in flight together.
  static constexpr int kBatch = kLaneTokens == 1 ? 8 : 4;

  // Lanes past the tile's end repeat its last token. What they yield is never written out.
  DEVICE TokenScaleGather(const Group& group, const Tile& tile)
      : k_(group.k),
        atoms_left_(min(tile.k_end * kStageAtoms, int(ceil_div(group.k, kAtomK))) -
                    tile.k_begin * kStageAtoms) {
#pragma unroll
    for (int index = 0; index < kLaneTokens; ++index) {
      const int token =
          min(tile.first_token + index * kWarpSize + lane_index(), tile.token_end - 1);
      next_[index] = atoms_of_row(group.a.scales, group.m, group.k, tile.batch, token) +
                     tile.k_begin * kAtomRowBytes + offset_in_atom(token);
    }
  }

  // Atoms past K are zeros.
  DEVICE void load_batch() {
#pragma unroll
    for (int atom = 0; atom < kBatch * kStageAtoms; ++atom) {
#pragma unroll
      for (int index = 0; index < kLaneTokens; ++index) {
        words_[atom][index] =
            atom < atoms_left_ ? (next_[index] + atom * kAtomBytes).load_u32() : 0;
      }
    }
    atoms_left_ -= kBatch * kStageAtoms;
#pragma unroll
    for (GlobalAddress& address : next_) address += kBatch * kAtomRowBytes;
  }

  // Stores the batch's block `at`, which is `k_block` of the GEMM.
  DEVICE void store(uint32_t stage, int at, int k_block) {
    auto* const words = words_ + at * kStageAtoms;
    if (has_padded_scales(k_, k_block)) {
#pragma unroll
      for (int mma = 0; mma < kStageAtoms; ++mma) {
#pragma unroll
        for (uint32_t& word : words[mma]) word &= scale_mask(k_, k_block * kStageAtoms + mma);
      }
    }
    // A word goes to the tmem column of its place in the line, so two narrow MMAs share an atom.
#pragma unroll
    for (int atom = 0; atom < Config::kSfaAtoms; ++atom) {
      uint32_t line[kAtomColumns] = {};
#pragma unroll
      for (int place = 0; place < kAtomColumns; ++place) {
        const int column = atom * kAtomColumns + place, index = column % Config::kSfaColumns;
        if (index < kLaneTokens) line[place] = words[column / Config::kSfaColumns][index];
      }
      st_shared_v4(stage + Stage<Config>::kSfa + atom * kAtomBytes + lane_index() * sizeof(line),
                   line);
    }
  }

 private:
  const int k_;
  int atoms_left_;
  GlobalAddress next_[kLaneTokens];
  uint32_t words_[kBatch * kStageAtoms][kLaneTokens];
};

template <typename Config>
DEVICE void run_gather_warp(const typename Config::Table& table, Smem<Config> smem) {
  auto scheduler = Cta<Config>::scheduler(table);
  PipelineState pipeline;
  for (Tile tile; scheduler.next(tile);) {
    TokenScaleGather<Config> gather(table[tile.group].group, tile);
#pragma unroll 1
    for (int first = tile.k_begin; first < tile.k_end; first += gather.kBatch) {
      gather.load_batch();
#pragma unroll
      for (int at = 0; at < gather.kBatch; ++at) {
        if (first + at >= tile.k_end) break;
        mbarrier_wait(smem.empty(pipeline.stage), pipeline.phase ^ 1);
        gather.store(smem.stage(pipeline.stage), at, first + at);
        hand_over(smem.full(pipeline.stage));
        pipeline.advance(Config::kStages);
      }
    }
  }
}

}  // namespace tcgen05
