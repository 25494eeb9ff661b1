// The constants that derive from moe_gemv.cu's options, its parameters, and a warp's share of work.
#pragma once

#include "dequantize/e2m1.cuh"
#include "epilogue/elementwise.cuh"
#include "quantize/input_scales.cuh"

namespace gemv {

constexpr int kBlockK = kPieces * kPieceK;
constexpr int kRunRows = 8;  // A run is the weight rows of half an MMA.
constexpr int kMostWarps = 16;

struct Params {
  // `a` has 16-bit or fp32 values even in W4A4. `offsets` has the expert of each pick.
  Group group;
  InputScales input_scales;
  const void* router_weights;
  int router_format;
  int has_wide_picks;    // The experts' numbers have 64 bits.
  int picks_per_input;   // Picks that read the same row of `a`.
  int picks_per_output;  // Picks that are added up in one row of the output.
  int k_warps;           // Warps that split the K of one pick.
  uint32_t output_rows;
};

template <typename Options>
struct GemvConfig : Options {
  static constexpr int kAllRuns = Options::kRuns * Options::kMatrices;
  static constexpr int kTilesPerAtom = kAtomRows / kRunRows / Options::kRuns;
  static constexpr Format kMmaFormat = kMmaFormatOf<Options::kAFormat>;
  static constexpr bool kScalesTokens = Options::kAFormat == Format::fp4;
  static constexpr float kAccGain = kAccGainOf<Options::kAFormat>;
};

// Where a warp works. A tile's runs lie 32 rows apart, so that their scales are adjacent in an
// atom.
template <typename Config>
struct Place {
  uint32_t output_row, first_column;
  uint32_t slot;  // Which of the output row's picks.
  uint32_t pick, k_warp;

  DEVICE explicit Place(const Params& params) {
    // The CTAs with the same columns start together. So where picks share an expert, DRAM delivers
    // its weights once, and L2 does the rest.
    constexpr uint32_t kAdjacentTiles = 4;
    static_assert(Config::kTilesPerAtom % kAdjacentTiles == 0);
    const uint32_t band = blockIdx.x / kAdjacentTiles / params.output_rows;
    const uint32_t tile = band * kAdjacentTiles + blockIdx.x % kAdjacentTiles;
    const uint32_t within = tile % Config::kTilesPerAtom;
    output_row = blockIdx.x / kAdjacentTiles - band * params.output_rows;
    first_column = tile / Config::kTilesPerAtom * kAtomRows + within % 4 * kRunRows +
                   within / 4 * Config::kRuns * 32;
    slot = warp_index() / uint32_t(params.k_warps);
    k_warp = warp_index() - slot * params.k_warps;
    pick = output_row * params.picks_per_output + slot;
  }

  // It may lie past N. The runs of the up matrix follow those of the gate.
  DEVICE int column(uint32_t run, uint32_t row) const {
    return first_column + run % Config::kRuns * 32 + row;
  }
};

}  // namespace gemv
