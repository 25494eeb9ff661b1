// A warp's share of K: the warps take the blocks of 128 in turn.
#pragma once

#include "direct/cursors.cuh"
#include "ptx/mma.cuh"

namespace direct {

template <typename Config>
class MainLoop {
 public:
  using Accumulators = typename Config::Accumulators;
  using Weights = direct::Weights<Config>;
  using Tokens = direct::Tokens<Config>;

  DEVICE MainLoop(const TileRows<Config>& rows, int first_piece, int pieces)
      : weight_cursor_(rows, min(first_piece, max(pieces, 1) - 1)),
        token_cursor_(rows, min(first_piece, max(pieces, 1) - 1)),
        pieces_left_(pieces - first_piece) {}

  DEVICE void prefetch_weight_scales() const { weight_cursor_.prefetch_scales(); }

  // The `shares` CTAs that read the same tokens divide K among them.
  DEVICE void prefetch_tokens(uint32_t share, uint32_t shares) const {
#pragma unroll 1
    for (int ahead = share * kPieces; ahead < pieces_left_; ahead += shares * kPieces) {
      token_cursor_.prefetch(ahead);
    }
  }

  DEVICE void run(Accumulators& acc) {
    if (!any_piece_left()) return;
    Weights first, second;
    if constexpr (Config::kLoadsAhead) weight_cursor_.load(first);
    if constexpr (kTokensRoll) load_first_tokens();
    if constexpr (Config::kLoadsAhead) {
#pragma unroll 1
      while (step(acc, first, second) && step(acc, second, first));
    } else {
#pragma unroll 1
      do {
        weight_cursor_.load(first);
        if constexpr (!kTokensRoll) load_first_tokens();
      } while (step(acc, first, second));
    }
  }

 private:
  // A vector of tokens is reloaded as soon as it is used. A piece of 16-bit tokens has four
  // vectors, of which two are held at a time.
  static constexpr bool kTokensRoll = Config::kLoadsAhead || !Config::kPackedA;
  static constexpr int kHeldVectors = Config::kPackedA ? 1 : 2;

  DEVICE void load_first_tokens() {
#pragma unroll
    for (int at = 0; at < kHeldVectors; ++at) token_cursor_.load(tokens_, at);
  }

  DEVICE void replace_tokens(int used) {
    const int wanted = used + kHeldVectors;
    if (wanted == Config::kAVectors) token_cursor_.advance(stride());
    if (kTokensRoll && used < Config::kAVectors) {
      token_cursor_.load(tokens_, wanted % Config::kAVectors);
    }
  }

  DEVICE bool any_piece_left() const { return __any_sync(kAllLanes, pieces_left_ > 0); }

  // A lane with no further piece stays on its last.
  DEVICE uint32_t stride() const { return pieces_left_ > 0 ? Config::kTurnPieces : 0; }

  // Multiplies one block of K, and returns whether there is another.
  DEVICE bool step(Accumulators& acc, const Weights& weights, Weights& next) {
    const bool inside = Config::kWholeKBlocks || pieces_left_ > 0;
    pieces_left_ -= Config::kTurnPieces;
    weight_cursor_.advance(stride());
    const bool more = any_piece_left();
    if (Config::kLoadsAhead && more) weight_cursor_.load(next);
    multiply(acc, weights, inside);
    return more;
  }

  // A piece past K counts as zeros. What was loaded for it may be padding, or infinite.
  DEVICE void multiply(Accumulators& acc, const Weights& weights, bool inside) {
    const uint32_t own_bytes = inside ? (lane_index() % 2 ? 0x32 : 0x10) : 0x44;
    uint32_t scales[Config::kRuns];
#pragma unroll
    for (int run = 0; run < Config::kRuns; ++run) {
      const uint32_t bytes = __byte_perm(weights.scales[run / 4][run % 4], 0, own_bytes);
      scales[run] = dequantize_scales<Config::kMmaFormat>(bytes);
    }
    const Tokens at_start = tokens_;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t token_pairs[Config::kPanels][4];
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel) {
        pair_tokens(token_pairs[panel], Config::kPackedA ? at_start : tokens_, panel, word, inside);
      }
      replace_tokens(word);
#pragma unroll
      for (int run = 0; run < Config::kRuns; run += 2) {
        uint32_t pairs[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          dequantize_word<Config::kMmaFormat>(pairs[half], weights.codes[run + half][word],
                                              broadcast_half(scales[run + half], word / 2));
        }
#pragma unroll
        for (int index = 0; index < 2 * Config::kPanels; ++index) {
          const int p = index / Config::kPanels * 2, panel = index % Config::kPanels;
          mma_sync<Config::kMmaFormat>(acc[run / 4][run / 2 % 2][panel],
                                       {pairs[0][p], pairs[1][p], pairs[0][p + 1], pairs[1][p + 1]},
                                       token_pairs[panel] + p);
        }
      }
    }
  }

  static DEVICE void pair_tokens(uint32_t (&pairs)[4], const Tokens& tokens, int panel, int word,
                                 bool inside) {
    if constexpr (Config::kPackedA) {
      const uint32_t scales =
          dequantize_scales<Config::kMmaFormat>(inside ? tokens.scales[panel] : 0);
      dequantize_word<Config::kMmaFormat>(pairs, tokens.values[panel][0][word],
                                          broadcast_half(scales, word / 2));
    } else {
      pair_like_codes(pairs, tokens.values[panel][word]);
#pragma unroll
      for (uint32_t& pair : pairs) pair = inside ? pair : 0;
    }
  }

  WeightCursor<Config> weight_cursor_;
  TokenCursor<Config> token_cursor_;
  Tokens tokens_;
  int pieces_left_;
};

}  // namespace direct
