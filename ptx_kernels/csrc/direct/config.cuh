// The constants that derive from direct_gemm.cu's options.
#pragma once

#include "common/single_tile.cuh"
#include "dequantize/e2m1.cuh"
#include "epilogue/elementwise.cuh"

namespace direct {

using Record = SingleTileRecord;

template <typename Options>
struct DirectConfig : Options {
  static constexpr int kBlockK = kPieces * kPieceK;
  static constexpr int kCombsPerMatrix = Options::kCombs / Options::kMatrices;
  static constexpr int kBlockN = kCombsPerMatrix * kCombRows;
  static constexpr int kRuns = Options::kCombs * 4;  // Of 8 weight rows.
  static constexpr int kPanels = Options::kBlockM / kPanelTokens;

  static constexpr bool kPackedA = Options::kAFormat == Format::fp4;
  static constexpr int kAPieceBytes = kPackedA ? kPieceBytes : kPieceK * 2;
  static constexpr int kAVectors = kAPieceBytes / 16;
  // The pieces that all warps cover in one turn.
  static constexpr int kTurnPieces = Options::kWarps * kPieces;

  static constexpr Format kMmaFormat = kMmaFormatOf<Options::kAFormat>;
  static constexpr bool kScalesTokens = kPackedA;
  static constexpr float kAccGain = kAccGainOf<Options::kAFormat>;

  using Table = GroupTable<Record, Options::kTableCapacity>;
  using Accumulators = float[Options::kCombs][2][kPanels][4];

  // A tile's combs are spread over a whole atom, so the tiles cover whole atoms.
  static DEVICE constexpr Tiling tiling() {
    return {.block_m = Options::kBlockM, .block_n = kBlockN, .n_alignment = kAtomRows};
  }
};

}  // namespace direct
