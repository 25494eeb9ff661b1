// A warp's share of K. The warps of a cluster take the blocks of 128 in turn.
//
// Each warp has a ring of stages of its own, so the loop has no barrier between warps. A strip is
// one group of copies, and is refilled as soon as it has been read. So nearly all of the ring is in
// flight at any time, and little work is left when the last bytes land.
#pragma once

#include "common/pipeline.cuh"
#include "ptx/mma.cuh"
#include "skinny/loaders.cuh"

namespace skinny {

template <typename Config, bool kPacked = Config::kPackedA>
struct TokenLoaderOf {
  using Type = TokenLoader<Config>;
};

template <typename Config>
struct TokenLoaderOf<Config, true> {
  using Type = PackedTokenLoader<Config>;
};

template <typename Config>
class MainLoop {
 public:
  DEVICE MainLoop(const Record& record, const Tile& tile, Share warp, uint32_t ring)
      : weights_(record, tile, warp.index),
        tokens_(record, tile, warp.index),
        ring_(ring),
        own_bytes_(opaque(ring + lane_index() * 16)),
        warps_(warp.count),
        k_to_copy_((tile.is_zero ? 0 : record.group.k) - warp.index * kBlockK) {}

  DEVICE void prefetch() const { weights_.prefetch(k_to_copy_); }

  DEVICE void start() {
#pragma unroll
    for (int stage = 0; stage < Config::kStages; ++stage) {
#pragma unroll
      for (int strip = 0; strip < Config::kStrips; ++strip) {
        copy(ring_ + stage * Config::kStageBytes, own_bytes_ + stage * Config::kStageBytes, strip);
      }
    }
  }

  // The ring is free afterwards.
  DEVICE void run(typename Config::Accumulators& acc) {
    uint32_t stage = ring_, own_bytes = own_bytes_;
    const int k_ahead = Config::kStages * warps_ * kBlockK;
#pragma unroll 1
    while (k_to_copy_ + k_ahead > 0) {
      // An atom's last two scales may be padding, and so NaN.
      const bool inside =
          Config::kWholeKBlocks || lane_index() % kPieces * kPieceK < k_to_copy_ + k_ahead;
      Piece tokens[Config::kPanels];
#pragma unroll
      for (int strip = 0; strip < Config::kStrips; ++strip) {
        take_over_in_warp<Config::kStages * Config::kStrips - 1>();
        const Strip weights = weights_.read(own_bytes, strip);
#pragma unroll
        for (int panel = 0; panel < Config::kPanels; ++panel) {
          if (strip == 0) tokens_.read(tokens[panel], stage, panel);
        }
        hand_back_in_warp();
        copy(stage, own_bytes, strip);
        multiply(acc[strip], weights, tokens, inside);
      }
      if constexpr (Config::kStages > 1) {
        const bool wraps = stage == ring_ + (Config::kStages - 1) * Config::kStageBytes;
        stage = wraps ? ring_ : stage + Config::kStageBytes;
        own_bytes = wraps ? own_bytes_ : own_bytes + Config::kStageBytes;
      }
    }
    take_over_in_warp<0>();
  }

 private:
  DEVICE void copy(uint32_t stage, uint32_t own_bytes, int strip) {
    weights_.copy(own_bytes, strip, k_to_copy_);
    if (strip == 0) tokens_.copy(stage, k_to_copy_);
    cp_async_commit();
    if (strip < Config::kStrips - 1) return;
    weights_.advance(warps_);
    tokens_.advance(warps_);
    k_to_copy_ -= warps_ * kBlockK;
  }

  static DEVICE void multiply(float (&acc)[Config::kPanels][4], const Strip& weights,
                              const Piece (&tokens)[Config::kPanels], bool inside) {
    uint32_t scales[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales[half] = dequantize_scales<Config::kMmaFormat>(inside ? weights.scales[half] : 0);
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t pairs[2][4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        dequantize_word<Config::kMmaFormat>(pairs[half], weights.codes[half][word],
                                            broadcast_half(scales[half], word / 2));
      }
#pragma unroll
      for (int index = 0; index < 2 * Config::kPanels; ++index) {
        const int p = index / Config::kPanels * 2, panel = index % Config::kPanels;
        mma_sync<Config::kMmaFormat>(acc[panel],
                                     {pairs[0][p], pairs[1][p], pairs[0][p + 1], pairs[1][p + 1]},
                                     tokens[panel][word] + p);
      }
    }
  }

  WeightLoader<Config> weights_;
  typename TokenLoaderOf<Config>::Type tokens_;
  const uint32_t ring_, own_bytes_, warps_;
  int k_to_copy_;  // What is left of K at the next block to copy.
};

}  // namespace skinny
