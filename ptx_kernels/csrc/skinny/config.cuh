// The constants that derive from skinny_gemm.cu's options, its parameters, and a tile's rows.
#pragma once

#include "common/single_tile.cuh"
#include "dequantize/e2m1.cuh"
#include "epilogue/elementwise.cuh"

namespace skinny {

constexpr int kBlockK = kPieces * kPieceK, kBlockAtoms = kBlockK / kAtomK;

// A tile takes its weight rows in the order in which their scales lie in an atom. A sector is the 8
// rows whose scales share 32 bytes there, so a tile of any number of sectors reads no spare scale.
constexpr int kSectorRows = 8, kSectorBytes = 32;
// A strip is the two sectors of one MMA. In a dual GEMM, they are the same rows of gate and up.
constexpr int kStripRows = 2 * kSectorRows;

// The weight row, and so the output column, at a position in that order. It may lie past N.
DEVICE int row_at(uint32_t position) {
  return position / kAtomRows * kAtomRows + position % kAtomRows / 4 + position % 4 * 32;
}

using Record = SingleTileRecord;

template <typename Options>
struct SkinnyConfig : Options {
  static constexpr int kBlockK = skinny::kBlockK;
  static constexpr int kWeightRows = Options::kStrips * kStripRows;
  static constexpr int kBlockN = kWeightRows / Options::kMatrices;
  static constexpr int kPanels = Options::kBlockM / kPanelTokens;

  static constexpr bool kPackedA = Options::kAFormat == Format::fp4;
  static constexpr Format kMmaFormat = kMmaFormatOf<Options::kAFormat>;
  static constexpr bool kScalesTokens = kPackedA;
  static constexpr float kAccGain = kAccGainOf<Options::kAFormat>;

  // A stage holds one block of K: the panels of tokens, and then the strips. NVFP4 values are
  // followed by their scales.
  static constexpr int kTokenBytes = kPackedA ? kBlockK / 2 : kBlockK * 2;
  static constexpr int kPanelScalesAt = kPanelTokens * kTokenBytes;
  static constexpr int kPanelBytes = kPanelScalesAt + kPackedA * kWarpSize * 4;
  static constexpr int kSectorCodeBytes = kSectorRows * kBlockK / 2;
  static constexpr int kStripScalesAt = 2 * kSectorCodeBytes;
  static constexpr int kStripBytes = kStripScalesAt + 2 * kBlockAtoms * kSectorBytes;
  static constexpr int kStripsAt = kPanels * kPanelBytes;
  static constexpr int kStageBytes = kStripsAt + Options::kStrips * kStripBytes;
  static_assert(Options::kStages * kStageBytes <= Options::kWarpBytes);

  using Table = GroupTable<Record, Options::kTableCapacity>;
  using Accumulators = float[Options::kStrips][kPanels][4];

  static DEVICE constexpr Tiling tiling() {
    return {.block_m = Options::kBlockM, .block_n = kBlockN, .n_alignment = kAtomRows};
  }
};

// Whether the value at `k` in a block lies past K, of which `k_left` remain at the block's start.
template <typename Config>
DEVICE bool is_past_k(int k, int k_left) {
  return (Config::kWholeKBlocks ? 0 : k) >= k_left;
}

}  // namespace skinny
