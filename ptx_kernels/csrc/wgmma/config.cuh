// The constants that derive from wgmma_gemm.cu's options, its parameters, and the layout of smem.
#pragma once

#include "common/pipeline.cuh"
#include "common/weight_caching.cuh"
#include "dequantize/e2m1.cuh"
#include "dequantize/fp8.cuh"
#include "epilogue/nvfp4.cuh"
#include "stream_k/partition.cuh"
#include "wgmma/dense_tiles.cuh"

namespace wgmma {

constexpr int kWarpgroupRows = 64;  // Weight rows, which are the M side of a wgmma.
constexpr int kTokenRowBytes = 128;
constexpr int kTokenScalesBytes = 2048;

// Named barriers. Tiles whose warpgroups split K store directly, so their warps may take those of
// `bar_sync_warpgroup` for the swap.
constexpr int kFirstSwapBarrier = 1, kConsumersBarrier = 5, kSetUpBarrier = 6;

template <typename Config>
struct Stage;

template <typename Options>
struct WgmmaConfig : Options, AccScaling<Options> {
  using Stage = wgmma::Stage<WgmmaConfig>;

  static_assert(!AccScaling<Options>::kFp8 || (Options::kPrepass && Options::kPermuted));
  static_assert(!Options::kFused || (!Options::kPrepass && Options::kPermuted));
  static_assert(!Options::kGathered || (Options::kPrepass && Options::kForm == Form::experts));
  static_assert(!Options::kOverlaps ||
                (Options::kForm == Form::dense && Options::kKWarpgroups == 1));
  static_assert(Options::kBlockK == 128 || !Options::kPermuted, "K is permuted in blocks of 128");

  static constexpr int kWeightRows = Options::kRowWarpgroups * kWarpgroupRows;
  static constexpr int kBlockN = kWeightRows / Options::kMatrices;
  // Where the second CTA of a cluster starts, in columns after the first. See overlap.cuh.
  static constexpr int kSecondCtaAt =
      Options::kOverlaps * (kBlockN - kWarpgroupRows / Options::kMatrices);
  static constexpr int kClusterN = kSecondCtaAt + kBlockN;
  static constexpr int kRowWarps = Options::kRowWarpgroups * kWarpgroupWarps;
  static constexpr int kConsumerWarps = kRowWarps * Options::kKWarpgroups;
  static constexpr int kThreads = kConsumerWarps * kWarpSize + kWarpgroupThreads;
  static constexpr int kPanels = Options::kBlockM / kPanelTokens;

  // Up to 16 tokens mma.sync is faster, since a wgmma would outlast the dequantization that feeds
  // it.
  static constexpr bool kUsesWgmma = Options::kBlockM > 16;
  static constexpr int kMmasPerStage = Options::kBlockK * kBytesOf<Options::kMmaFormat> / 32;
  static constexpr bool kPackedTokens = Options::kFused && Options::kAFormat == Format::fp4;

  static constexpr int kOperandMaps = Options::kMatrices + !Options::kGathered;

  struct Record {
    TensorMap maps[kOperandMaps + (Options::kStagingTokens > 0)];
    Group group;
    Fp8Scales fp8_scales;
    const uint8_t* tokens;  // A gather reads these, and has no `a_map`.
    // TMA takes about four times as long over a row outside its tensor as over one inside. So a
    // box is no higher than the group's tiles, and an expert's tile may load as several.
    int a_box_rows;
    int work_end;
#if QUANTIZES_OUT
    Nvfp4Output nvfp4;
#endif

    DEVICE const TensorMap& b_map(int which) const { return maps[which]; }
    DEVICE const TensorMap& a_map() const { return maps[Options::kMatrices]; }
    // RowWindow below explains this map's coordinates.
    DEVICE const TensorMap& out_map() const { return maps[kOperandMaps]; }
  };
  using Table = GroupTable<Record, Options::kTableCapacity>;

  // How K is split is a run-time choice, so that one binary serves them all.
  struct Params {
    // Each line of the parameters is slow to read at first, so these share one.
    SmallGrid grid;
    SmallDivisor split;  // The CTAs of a cluster.
    int stages;
    int buffer_offset;  // In smem.
    WeightCaching caching;
    StreamK stream_k;
    uint32_t powers_of_two[9];  // See `Multiplies`.
    Table table;
  };

  // The prepass lets this launch start only after its own griddepcontrol.wait, so all launches
  // before it have finished. The offsets can then be read at once, though not through L1.
  static constexpr bool kReadsOffsetsEarly = Options::kForm == Form::experts && Options::kPrepass;
  // Otherwise offsets, or a table in global memory, may be read only after griddepcontrol.wait.
  static constexpr bool kTilesKnownEarly =
      kReadsOffsetsEarly || (Options::kForm != Form::experts && !Table::kInGlobalMemory);

  using Accumulators = float[Options::kBlockM / 2];

  static DEVICE constexpr Tiling tiling() {
    // Tiles of equal height can all load by one box, even where the MMAs keep their full width.
    constexpr uint32_t kStep = Options::kNarrowestMma < Options::kBlockM ? Options::kWidthStep : 1;
    return {.block_m = Options::kBlockM,
            .block_n = kClusterN,
            .m_step = kStep,
            .n_alignment = kClusterN,
            .lowest_m = Options::kLowestM};
  }
};

// TMA clips a box only at the edges of its tensor, but a tile ends where its expert or its matrix
// does. So the output is mapped as overlapping windows: element (x, i, j) is byte x of row
// i + j - kBoxRows, for i below kBoxRows. A box that starts at a later i has fewer rows inside.
template <int kBoxRows>
struct RowWindow {
  int i, j;

  DEVICE RowWindow(int first_row, int rows) : i(kBoxRows - rows), j(first_row + rows) {}
};

// Byte offsets within a stage.
template <typename Config>
struct Stage {
  // The tokens as the MMA reads them: one or two tiles of 128-byte swizzled rows.
  static constexpr int kATileBytes = Config::kBlockM * kTokenRowBytes;
  static constexpr int kATiles = Config::kMmasPerStage / 4;
  static constexpr int kCodeRowBytes = Config::kBlockK / 2;
  // The atoms that cover 128 rows.
  static constexpr int kAtomRowBytes = Config::kBlockK / kAtomK * kAtomBytes;
  // An expert's tokens may start anywhere in an atom, and so reach into the next.
  static constexpr int kSfaAtomRows = 2;

  static constexpr int kA = 0;
  static constexpr int kB = kATiles * kATileBytes;
  static constexpr int kSfb = kB + Config::kWeightRows * kCodeRowBytes;
  static constexpr int kSfbEnd = kSfb + Config::kMatrices * Config::kSfbAtomRows * kAtomRowBytes;
  // NVFP4 tokens as they arrive, where the kernel dequantizes them itself.
  static constexpr int kSfa = kSfbEnd;
  static constexpr int kPackedA = kSfa + kSfaAtomRows * kAtomRowBytes;
  static constexpr int kPackedABytes = Config::kBlockM * kCodeRowBytes;
  // Swizzled tiles start on 1024-byte boundaries.
  static constexpr int kBytes =
      round_up(Config::kPackedTokens ? kPackedA + kPackedABytes : kSfbEnd, 1024);
  static_assert(kBytes == Config::kStageBytes);

  static DEVICE constexpr int b(int which) { return kB + which * Config::kBlockN * kCodeRowBytes; }
  static DEVICE constexpr int sfb(int which) {
    return kSfb + which * Config::kSfbAtomRows * kAtomRowBytes;
  }
};

// In order: the barriers, FP8's table and token scales, the stages, and a buffer for the epilogue.
template <typename Config>
struct Smem {
  static constexpr int kFp8TableAt = 1024;
  static constexpr int kTokenScalesAt = kFp8TableAt + kFp8TableBytes;
  static constexpr int kStagesAt = Config::kFp8 ? kTokenScalesAt + kTokenScalesBytes : kFp8TableAt;
  static_assert(kStagesAt == Config::kHeaderBytes);

  uint32_t base;

  // Weights and tokens are ready for the MMAs.
  DEVICE uint32_t full(uint32_t index) const { return base + index * kBarrierBytes; }
  // The consumers have finished with the stage.
  DEVICE uint32_t empty(uint32_t index) const { return full(Config::kMaxStages + index); }
  // The tokens have landed, and are ready for the converter warps, or for a gather's fence.
  DEVICE uint32_t landed(uint32_t index) const { return full(2 * Config::kMaxStages + index); }
  // All partial sums for a consumer warp are in the buffer.
  DEVICE uint32_t partials_full(uint32_t index) const {
    return full(3 * Config::kMaxStages + index);
  }

  // Every warp calls this once, before it first uses an mbarrier. Most warps first find their tile,
  // while two consumers initialize the mbarriers.
  static DEVICE void wait_for_set_up() { barrier_sync<Config::kThreads>(kSetUpBarrier); }

  DEVICE uint32_t fp8_table() const { return base + kFp8TableAt; }
  DEVICE uint32_t token_scales() const { return base + kTokenScalesAt; }
  DEVICE uint32_t stage(uint32_t index) const {
    return base + kStagesAt + index * Stage<Config>::kBytes;
  }
};

}  // namespace wgmma
