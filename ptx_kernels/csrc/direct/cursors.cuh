// A lane's place along K in each operand. A cursor moves by an even number of pieces.
#pragma once

#include "direct/tile_rows.cuh"
#include "ptx/global.cuh"

namespace direct {

// Two pieces share an atom, so their scales lie half an atom apart on average.
constexpr int kSfPieceBytes = kAtomBytes / 2;

// A lane's piece of four rows of each comb.
template <typename Config>
struct Weights {
  uint32_t codes[Config::kRuns][4];
  uint32_t scales[Config::kCombs][4];
};

template <typename Config>
class WeightCursor {
 public:
  DEVICE WeightCursor(const TileRows<Config>& rows, uint32_t piece) {
    const int row = lane_index() / kPieces;
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      codes_[run] = rows.weights(run / 4, run % 4 * 8 + row) + piece * kPieceBytes;
    }
#pragma unroll
    for (int comb = 0; comb < Config::kCombs; ++comb) {
      scales_[comb] =
          rows.weight_atoms(comb) + piece / 2 * kAtomBytes + offset_in_atom(rows.column(comb, row));
    }
  }

  DEVICE void load(Weights<Config>& weights) const {
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      if (run % 4 == 0) scales_[run / 4].stream(weights.scales[run / 4]);
      codes_[run].stream(weights.codes[run]);
    }
  }

  DEVICE void advance(uint32_t pieces) {
#pragma unroll
    for (GlobalAddress& address : codes_) address += pieces * kPieceBytes;
#pragma unroll
    for (GlobalAddress& address : scales_) address += pieces * kSfPieceBytes;
  }

  DEVICE void prefetch_scales() const {
#pragma unroll
    for (const GlobalAddress& address : scales_) address.prefetch();
  }

 private:
  GlobalAddress codes_[Config::kRuns], scales_[Config::kCombs];
};

// A lane's piece of one token of each panel.
template <typename Config>
struct Tokens {
  uint32_t values[Config::kPanels][Config::kAVectors][4];
  uint32_t scales[Config::kPanels];
};

template <typename Config>
class TokenCursor {
 public:
  DEVICE TokenCursor(const TileRows<Config>& rows, uint32_t piece) {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      const int token = panel * kPanelTokens + lane_index() / kPieces;
      values_[panel] = rows.tokens(token) + piece * Config::kAPieceBytes;
      if constexpr (Config::kPackedA) {
        scales_[panel] = rows.token_scales(token) + piece / 2 * kAtomBytes + piece % 2 * 2;
      }
    }
  }

  DEVICE void load(Tokens<Config>& tokens, int vector) const {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if constexpr (Config::kPackedA) tokens.scales[panel] = scales_[panel].load_u16();
      (values_[panel] + vector * 16).load(tokens.values[panel][vector]);
    }
  }

  DEVICE void advance(uint32_t pieces) {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      values_[panel] += pieces * Config::kAPieceBytes;
      if constexpr (Config::kPackedA) scales_[panel] += pieces * kSfPieceBytes;
    }
  }

  DEVICE void prefetch(uint64_t pieces_ahead) const {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if constexpr (Config::kPackedA) (scales_[panel] + pieces_ahead * kSfPieceBytes).prefetch();
#pragma unroll
      for (int at = 0; at < Config::kAPieceBytes; at += 32) {
        (values_[panel] + pieces_ahead * Config::kAPieceBytes + at).prefetch();
      }
    }
  }

 private:
  GlobalAddress values_[Config::kPanels], scales_[Config::kPanels];
};

}  // namespace direct
