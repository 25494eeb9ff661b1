// The warp that fills the stages. In a pair each CTA loads its own share, and signals the leader.
#pragma once

#include "ptx/control.cuh"
#include "ptx/global.cuh"
#include "ptx/pair.cuh"
#include "ptx/shared.cuh"
#include "tcgen05/layout.cuh"

namespace tcgen05 {

// The last stage's atoms of the 128 rows around `row`, with zeros for all that lies past K.
DEVICE void store_masked_atoms(uint32_t destination, const uint8_t* scales, int rows, int k,
                               int matrix, int row) {
  const uint4* source = reinterpret_cast<const uint4*>(atoms_of_row(scales, rows, k, matrix, row));
  const bool exists = row / kAtomRows * kAtomRows < rows;
#pragma unroll
  for (int index = 0; index < kStageAtoms; ++index) {
    const int atom = k / kStageK * kStageAtoms + index;
    const uint32_t mask = scale_mask(k, atom);
    uint4 words = {};
    if (exists && mask) words = source[int64_t{atom} * kWarpSize + lane_index()];
    st_shared_v4(destination + index * kAtomBytes + lane_index() * sizeof(uint4),
                 {words.x & mask, words.y & mask, words.z & mask, words.w & mask});
  }
}

template <typename Config>
DEVICE void store_masked_scales(const Group& group, const Tile& tile, uint32_t stage) {
  if constexpr (!Config::kSwapAb) {
    store_masked_atoms(stage + Stage<Config>::kSfa, group.a.scales, group.m, group.k, tile.batch,
                       Cta<Config>::first_token(tile));
  }
#pragma unroll
  for (int which = 0; which < Config::kMatrices; ++which) {
#pragma unroll
    for (int atom_row = 0; atom_row < Config::kSfbAtomRows; ++atom_row) {
      store_masked_atoms(stage + Stage<Config>::sfb(which, atom_row), group.weights(which).scales,
                         group.n, group.k, tile.matrix, tile.first_column + atom_row * kAtomRows);
    }
  }
  finish_smem_accesses();
  // The arrival that follows is relaxed.
  if constexpr (Config::kCtaGroup == 2) {
    fence_acq_rel_cluster();
  } else {
    __threadfence_block();
  }
}

// One tile's boxes. They are clipped at each matrix's edges, and what is missing reads as zero.
template <typename Config>
class TileLoader {
 public:
  // Weights that are read once should not push out of L2 the tokens, which every tile reads.
  DEVICE TileLoader(const typename Config::Record& record, const Tile& tile)
      : record_(record),
        tile_(tile),
        first_weight_(tile.first_column + Cta<Config>::rank_in_pair() * Config::kCtaWeightRows),
        a_policy_(tile.shares_weights ? createpolicy_evict_unchanged() : createpolicy_evict_last()),
        b_policy_(tile.shares_weights ? createpolicy_evict_unchanged()
                                      : createpolicy_evict_first()) {}

  DEVICE void load(int k_block, bool with_scales, uint32_t stage, uint32_t full) const {
    using Offsets = Stage<Config>;
    constexpr int kCtaGroup = Config::kCtaGroup;
    constexpr int kScaleBytes = Offsets::kSfbBytes + (Config::kSwapAb ? 0 : Offsets::kSfaBytes);
    const int first_token = Cta<Config>::first_token(tile_);
    const int token_rows = Cta<Config>::token_rows(tile_);

    mbarrier_arrive_expect_tx_cluster(
        full, Offsets::kBBytes + token_rows * kRowBytes + (with_scales ? kScaleBytes : 0));
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      tma_load_3d<kCtaGroup>(stage + Offsets::b(which), record_.b_map(which),
                             {k_block * kRowBytes, first_weight_, tile_.matrix}, full, b_policy_);
      if (!with_scales) continue;
      tma_load_4d<kCtaGroup>(stage + Offsets::sfb(which), record_.sfb_map(which),
                             {0, sf_k(k_block), tile_.first_column / kAtomRows, tile_.matrix}, full,
                             b_policy_);
    }
#pragma unroll
    for (int row = 0; row < Config::kCtaTokens; row += Config::kTokenBoxRows) {
      if (row > 0 && row >= token_rows) break;
      tma_load_3d<kCtaGroup>(stage + Offsets::kA + row * kRowBytes, record_.a_map(),
                             {k_block * kRowBytes, first_token + row, tile_.batch}, full,
                             a_policy_);
    }
    if constexpr (!Config::kSwapAb) {
      if (!with_scales) return;
      tma_load_4d<kCtaGroup>(stage + Offsets::kSfa, record_.sfa_map(),
                             {0, sf_k(k_block), first_token / kAtomRows, tile_.batch}, full,
                             a_policy_);
    }
  }

  DEVICE void prefetch_weights(int k_block) const {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      tma_prefetch_3d(record_.b_map(which), {k_block * kRowBytes, first_weight_, tile_.matrix});
      tma_prefetch_4d(record_.sfb_map(which),
                      {0, sf_k(k_block), tile_.first_column / kAtomRows, tile_.matrix});
    }
  }

 private:
  static DEVICE int sf_k(int k_block) { return k_block * (kAtomRowBytes / Config::kSfMapRowBytes); }

  const typename Config::Record& record_;
  const Tile& tile_;
  const int first_weight_;
  const uint64_t a_policy_, b_policy_;
};

// Brings the start of the first tile's weights into L2, while the launch before is still running.
template <typename Config>
DEVICE void prefetch_first_weights(const typename Config::Table& table) {
  // If that launch has ended already, the first load queues behind these, so they are few.
  constexpr int kBlocks = 4 / Config::kMatrices;
  Tile tile;
  if (Cta<Config>::scheduler(table).next(tile) && elect_one_sync()) {
    const TileLoader<Config> loader(table[tile.group], tile);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < min(tile.k_end, tile.k_begin + kBlocks); ++k_block) {
      loader.prefetch_weights(k_block);
    }
  }
  __syncwarp();
}

template <typename Config>
DEVICE void run_producer_warp(const typename Config::Table& table, Smem<Config> smem) {
  auto scheduler = Cta<Config>::scheduler(table);
  PipelineState pipeline;
  for (Tile tile; scheduler.next(tile);) {
    const auto& record = table[tile.group];
    if constexpr (Config::Table::kInGlobalMemory) {
      for (const TensorMap& map : record.maps) fence_proxy_tensormap_acquire(map);
    }
    const TileLoader<Config> loader(record, tile);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end;
         ++k_block, pipeline.advance(Config::kStages)) {
      const uint32_t stage = smem.stage(pipeline.stage);
      const bool is_padded = has_padded_scales(record.group.k, k_block);
      mbarrier_wait(smem.empty(pipeline.stage), pipeline.phase ^ 1);
      if (is_padded) store_masked_scales<Config>(record.group, tile, stage);
      if (elect_one_sync()) {
        loader.load(k_block, !is_padded, stage, Cta<Config>::in_leader(smem.full(pipeline.stage)));
      }
      __syncwarp();
    }
  }
  // No CTA may exit while an arrival is still on its way to it.
#pragma unroll 1
  for (int turn = 0; turn < Config::kStages; ++turn, pipeline.advance(Config::kStages)) {
    mbarrier_wait(smem.empty(pipeline.stage), pipeline.phase ^ 1);
  }
}

}  // namespace tcgen05
