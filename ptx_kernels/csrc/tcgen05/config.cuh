// The constants that derive from tcgen05_gemm.cu's options.
//
// As everywhere in this project, `a` and `sfa` are the tokens and their scales, and `b` and `sfb`
// are the weights'. With kSwapAb, the MMA takes the weights as its A and the tokens as its B.
#pragma once

#include "epilogue/elementwise.cuh"
#include "epilogue/nvfp4.cuh"
#include "ptx/cluster.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"

namespace tcgen05 {

constexpr int kEpilogueWarps = kTmemLanes / kWarpSize;
constexpr int kProducerWarp = kEpilogueWarps;
constexpr int kMmaWarp = kEpilogueWarps + 1;
constexpr int kGatherWarp = kEpilogueWarps + 2;  // Only with kSwapAb.

constexpr int kStageK = 256;
constexpr int kRowBytes = kStageK / 2;
constexpr int kStageAtoms = kStageK / kAtomK;  // Also the MMAs per stage and matrix.
constexpr int kAtomRowBytes = kStageAtoms * kAtomBytes;
constexpr int kAtomColumns = 4;  // In tmem, where a column holds the scales of 32 rows.

template <typename Options>
struct Tcgen05Config : Options {
  using Options::kBlockM, Options::kBlockN, Options::kCtaGroup, Options::kMatrices,
      Options::kSwapAb;

  static constexpr bool kSplitK = Options::kPartialSlots > 0;
  static constexpr int kThreads = (kGatherWarp + kSwapAb) * kWarpSize;
  static constexpr int kBlockK = kStageK;

  static constexpr int kMmaM = kSwapAb ? kBlockN : kBlockM;
  static constexpr int kMmaN = kSwapAb ? kBlockM : kBlockN;
  static constexpr int kCtaTokens = kBlockM / kCtaGroup;
  // A CTA of a pair holds half of the tile's weight rows, but the scales of all of them.
  static constexpr int kCtaWeightRows = kBlockN / kCtaGroup;
  static constexpr int kSfbAtomRows = ceil_div(kBlockN, kAtomRows);
  // The tokens' scales for one MMA. An MMA's scales must start on an even tmem column.
  static constexpr int kSfaColumns = round_up(ceil_div(kCtaTokens, kWarpSize), 2);
  static constexpr int kSfaAtoms = kStageAtoms * kSfaColumns / kAtomColumns;

  // A chunk is the accumulator columns that the epilogue loads from tmem at a time.
  static constexpr int kChunkColumns = kSwapAb || kSplitK || Options::kGated ? 16 : 32;
  static constexpr int kChunks = kMmaN / kChunkColumns;
  using Chunk = float[2][kChunkColumns];  // Only a dual GEMM uses the second row.

  static constexpr bool kScalesTokens = true;
  static constexpr float kAccGain = 1.0f;

  static_assert(Options::kAFormat == Format::fp4);
  static_assert(kMmaM == kCtaGroup * kTmemLanes);
  static_assert(kCtaGroup == 1 || !(kSplitK || kSwapAb), "a pair neither splits K nor swaps");
  static_assert(kBlockN == 64 || kBlockN % kAtomRows == 0, "sfb must start on an even column");

  struct Record {
    // With kSwapAb, the tokens' scales are gathered, and have no map.
    TensorMap maps[2 * kMatrices + 2 - kSwapAb];
    Group group;
    int work_end;
#if QUANTIZES_OUT
    Nvfp4Output nvfp4;
#endif

    DEVICE const TensorMap& b_map(int which) const { return maps[2 * which]; }
    DEVICE const TensorMap& sfb_map(int which) const { return maps[2 * which + 1]; }
    DEVICE const TensorMap& a_map() const { return maps[2 * kMatrices]; }
    DEVICE const TensorMap& sfa_map() const { return maps[2 * kMatrices + 1]; }
  };
  using Table = GroupTable<Record, Options::kTableCapacity>;

  // Offsets, or a table in global memory, may be read only after griddepcontrol.wait.
  static constexpr bool kTilesKnownEarly =
      Options::kForm != Form::experts && !Table::kInGlobalMemory;

  // Unless the tokens' scales are gathered, they reach tmem in whole atoms. An expert's tiles then
  // start on an atom's first row.
  static DEVICE constexpr Tiling tiling() {
    return {.block_m = kBlockM,
            .block_n = kBlockN,
            .m_step = uint32_t(kSwapAb ? Options::kTokenBoxRows : kBlockM),
            .m_alignment = uint32_t(kSwapAb ? 1 : kAtomRows),
            .n_alignment = kBlockN};
  }
};

// The CTA's part in its cluster, which takes whole tiles and divides either their tokens or K.
template <typename Config>
struct Cta {
  static DEVICE uint32_t rank_in_pair() { return Config::kCtaGroup == 1 ? 0 : cluster_ctarank(); }

  // The first CTA of a pair is its leader, and issues the MMAs for both.
  static DEVICE uint32_t in_leader(uint32_t address) {
    return Config::kCtaGroup == 1 ? address : mapa(address, 0);
  }

  static DEVICE int first_token(const Tile& tile) {
    return tile.first_token + rank_in_pair() * Config::kCtaTokens;
  }

  // The rows of `a` that the CTA loads and multiplies. As the MMA's N, their number may vary.
  static DEVICE uint32_t token_rows(const Tile& tile) {
    if (Config::kTokenBoxRows == Config::kCtaTokens) return Config::kCtaTokens;
    return round_up(tile.token_end - tile.first_token, Config::kTokenBoxRows);
  }

  static DEVICE TileScheduler<Config> scheduler(const typename Config::Table& table) {
    const Share split = Config::kSplitK ? Share{cluster_ctarank(), cluster_nctarank()} : Share{};
    return {table, {clusterid(), nclusterid()}, split};
  }
};

// If K ends inside an atom, the atom's last two scales are padding, and may be NaN. Their codes
// are zero, but the product would still be NaN, and TMA cannot leave out two bytes in four.
DEVICE bool has_padded_scales(int k, int k_block) {
  return k % kAtomK != 0 && k_block == k / kStageK;
}

// The bytes that lie within K, of a row's four scales in this atom.
DEVICE uint32_t scale_mask(int k, int atom) {
  constexpr uint32_t kFirstTwoScales = 0xFFFF;
  const int k_left = k - atom * kAtomK;
  return k_left >= kAtomK ? ~0u : k_left > 0 ? kFirstTwoScales : 0;
}

}  // namespace tcgen05
