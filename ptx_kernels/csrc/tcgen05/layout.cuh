// The layouts of smem and tmem. docs/blackwell.md has pictures.
#pragma once

#include "common/pipeline.cuh"
#include "tcgen05/config.cuh"

namespace tcgen05 {

// Byte offsets within a stage.
template <typename Config>
struct Stage {
  static constexpr int kA = 0;
  static constexpr int kB = Config::kCtaTokens * kRowBytes;
  static constexpr int kBBytes = Config::kMatrices * Config::kCtaWeightRows * kRowBytes;
  static constexpr int kSfa = kB + kBBytes;
  static constexpr int kSfaBytes = Config::kSfaAtoms * kAtomBytes;
  static constexpr int kSfb = kSfa + kSfaBytes;
  static constexpr int kSfbBytes = Config::kMatrices * Config::kSfbAtomRows * kAtomRowBytes;
  static constexpr int kBytes = kSfb + kSfbBytes;
  static_assert(kB % 1024 == 0 && kBytes % 1024 == 0, "swizzled tiles start on 1024 bytes");

  static DEVICE constexpr int b(int which) {
    return kB + which * Config::kCtaWeightRows * kRowBytes;
  }
  static DEVICE constexpr int sfb(int which, int atom_row = 0) {
    return kSfb + (which * Config::kSfbAtomRows + atom_row) * kAtomRowBytes;
  }
};

// A round is one tile that the CTA multiplies. Rounds are counted from zero.
template <typename Config>
struct Smem {
  static constexpr int kStages = Config::kStages;
  // A slot holds one warp's chunk of partial sums, from one other CTA.
  static constexpr int kSlotBytes =
      Config::kMatrices * Config::kChunkColumns * kWarpSize * sizeof(float);
  static constexpr int kSlotsAt = kStages * Stage<Config>::kBytes;
  static constexpr int kBarriersAt = kSlotsAt + Config::kPartialSlots * kSlotBytes;
  static constexpr int kBarriers = 2 * kStages + 4 + kEpilogueWarps;
  static_assert(kBarriersAt + (kBarriers + 1) * kBarrierBytes == Config::kSmemBytes);

  uint32_t base;

  DEVICE uint32_t stage(uint32_t index) const { return base + index * Stage<Config>::kBytes; }
  DEVICE uint32_t slot(uint32_t index) const { return base + kSlotsAt + index * kSlotBytes; }

  // The stage has landed in both CTAs of a pair. Only the leader's is used.
  DEVICE uint32_t full(uint32_t index) const { return base + kBarriersAt + index * kBarrierBytes; }
  // The MMAs have finished with the stage.
  DEVICE uint32_t empty(uint32_t index) const { return full(kStages + index); }
  // This round's accumulators are complete.
  DEVICE uint32_t tmem_full(uint32_t round) const { return full(2 * kStages + round % 2); }
  // Enough of them are read for a later round to start. Only the leader's is used.
  DEVICE uint32_t tmem_empty(uint32_t round) const { return full(2 * kStages + 2 + round % 2); }
  static DEVICE uint32_t tmem_phase(uint32_t round) { return round / 2 % 2; }
  // All partial sums for an epilogue warp are in their slots.
  DEVICE uint32_t partials_full(uint32_t warp) const { return full(2 * kStages + 4 + warp); }

  // Where tcgen05.alloc leaves the base address.
  DEVICE uint32_t tmem_base() const { return full(kBarriers); }
};

// Rounds alternate between two accumulators, so that an epilogue runs beside the next main loop.
// Two of 256 columns would leave no room for scales, so those overlap: the epilogue reads the
// common columns first, and the next round waits only for that.
template <typename Config>
struct Tmem {
  static constexpr int kAccColumns = Config::kMatrices * Config::kMmaN;
  static constexpr int kSfColumns =
      (Stage<Config>::kSfaBytes + Stage<Config>::kSfbBytes) / kAtomBytes * kAtomColumns;
  static constexpr int kSfAt = kTmemColumns - round_up(kSfColumns, 32);
  static constexpr bool kOverlaps = 2 * kAccColumns > kSfAt;
  static constexpr int kSecondAccAt = kOverlaps ? kSfAt - kAccColumns : kAccColumns;
  static constexpr int kCommonChunks = (kAccColumns - kSecondAccAt) / Config::kChunkColumns;
  static_assert(kSecondAccAt > 0 && kCommonChunks < Config::kChunks);

  // Round r may start once round r - kLag has had this many chunks read.
  static constexpr int kLag = kOverlaps ? 1 : 2;
  static constexpr int kChunksToDrain = kOverlaps ? kCommonChunks : Config::kChunks;

  uint32_t base;

  DEVICE uint32_t acc(uint32_t round, int which) const {
    return base + round % 2 * kSecondAccAt + which * Config::kMmaN;
  }
  // The common columns are the last of the first accumulator, and the first of the second.
  static DEVICE int chunk_at(uint32_t round, int turn) {
    return kOverlaps && round % 2 == 0 ? Config::kChunks - 1 - turn : turn;
  }

  // sfb comes before sfa, so that the 8 columns of a wide tile start on a multiple of 8, as they do
  // in CUTLASS.
  DEVICE uint32_t sfb(int mma, int which, int atom_row = 0) const {
    const int atom = (mma * Config::kMatrices + which) * Config::kSfbAtomRows + atom_row;
    return base + kSfAt + atom * kAtomColumns;
  }
  DEVICE uint32_t sfa(int mma) const { return sfb(kStageAtoms, 0) + mma * Config::kSfaColumns; }
};

}  // namespace tcgen05
