// The leader's warp that copies the scales to tmem and issues the MMAs.
#pragma once

#include "ptx/control.cuh"
#include "ptx/pair.cuh"
#include "tcgen05/layout.cuh"

namespace tcgen05 {

// One thread's copies and MMAs run in order, so every stage can use the same scale columns.
template <typename Config>
DEVICE void copy_scales(uint32_t stage, Tmem<Config> tmem) {
  const SmemDescriptor atoms = SmemDescriptor::scale_atom(stage);
#pragma unroll
  for (int atom = 0; atom < kStageAtoms; ++atom) {
    const SmemDescriptor own_atoms = atoms + atom * kAtomBytes;
    if (atom < Config::kSfaAtoms) {
      tcgen05_cp_32x128b<Config::kCtaGroup>(tmem.sfa(0) + atom * kAtomColumns,
                                            own_atoms + Stage<Config>::kSfa);
    }
#pragma unroll
    for (int index = 0; index < Config::kMatrices * Config::kSfbAtomRows; ++index) {
      const int which = index / Config::kSfbAtomRows, atom_row = index % Config::kSfbAtomRows;
      tcgen05_cp_32x128b<Config::kCtaGroup>(tmem.sfb(atom, which, atom_row),
                                            own_atoms + Stage<Config>::sfb(which, atom_row));
    }
  }
}

template <typename Config>
DEVICE void multiply_stage(uint32_t stage, Tmem<Config> tmem, uint32_t round, const Tile& tile,
                           bool is_first) {
  constexpr int kCtaGroup = Config::kCtaGroup;
  const SmemDescriptor codes = SmemDescriptor::swizzled_tile(stage);
  const uint32_t shape = nvfp4_instruction_descriptor(
      Config::kMmaM, Config::kSwapAb ? Cta<Config>::token_rows(tile) : Config::kMmaN);
  // A narrow tile may start halfway through its atom, whose columns hold 32 rows each.
  const uint32_t columns_into_atom =
      Config::kBlockN < kAtomRows ? uint32_t(tile.first_column) % kAtomRows / 32 : 0;
#pragma unroll
  for (int mma = 0; mma < kStageAtoms; ++mma) {
    const SmemDescriptor own_codes = codes + mma * kAtomK / 2;
    const ScaledOperand tokens{own_codes + Stage<Config>::kA, tmem.sfa(mma)};
    const bool adds = mma > 0 || !is_first;
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      const ScaledOperand weights{own_codes + Stage<Config>::b(which),
                                  tmem.sfb(mma, which) + columns_into_atom};
      const uint32_t acc = tmem.acc(round, which);
      if constexpr (Config::kSwapAb) {
        tcgen05_mma_mxf4nvf4<kCtaGroup>(acc, weights, tokens, shape, adds);
      } else if constexpr (!Config::kGated) {
        tcgen05_mma_mxf4nvf4<kCtaGroup>(acc, tokens, weights, shape, adds);
      } else if (which == 0) {
        tcgen05_mma_mxf4nvf4<kCtaGroup, Collector::fill>(acc, tokens, weights, shape, adds);
      } else {
        tcgen05_mma_mxf4nvf4<kCtaGroup, Collector::lastuse>(acc, tokens, weights, shape, adds);
      }
    }
  }
}

template <typename Config>
DEVICE void run_mma_warp(const typename Config::Table& table, Smem<Config> smem,
                         Tmem<Config> tmem) {
  const auto wait_until_may_start = [&](uint32_t round) {
    if (round < tmem.kLag) return;
    mbarrier_wait(smem.tmem_empty(round - tmem.kLag), smem.tmem_phase(round - tmem.kLag));
  };
  auto scheduler = Cta<Config>::scheduler(table);
  PipelineState pipeline;
  uint32_t round = 0;
  for (Tile tile; scheduler.next(tile);) {
    if (tile.k_begin >= tile.k_end) continue;
    const int k = table[tile.group].group.k;
    wait_until_may_start(round);
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end;
         ++k_block, pipeline.advance(Config::kStages)) {
      mbarrier_wait(smem.full(pipeline.stage), pipeline.phase);
      // The wait acquires only within this CTA, and the peer wrote these scales itself.
      if (Config::kCtaGroup == 2 && has_padded_scales(k, k_block)) fence_acq_rel_cluster();
      tcgen05_fence_after_thread_sync();
      if (elect_one_sync()) {
        copy_scales(smem.stage(pipeline.stage), tmem);
        multiply_stage(smem.stage(pipeline.stage), tmem, round, tile, k_block == tile.k_begin);
        hand_over_after_tcgen05<Config::kCtaGroup>(smem.empty(pipeline.stage));
        if (k_block + 1 == tile.k_end) {
          hand_over_after_tcgen05<Config::kCtaGroup>(smem.tmem_full(round));
        }
      }
      __syncwarp();
    }
    ++round;
  }
  // The leader may not exit before the peer's last arrivals, and the final barrier is relaxed.
  if constexpr (Config::kCtaGroup == 2) {
#pragma unroll
    for (int ahead = 0; ahead < tmem.kLag; ++ahead) wait_until_may_start(round + ahead);
  }
}

}  // namespace tcgen05
