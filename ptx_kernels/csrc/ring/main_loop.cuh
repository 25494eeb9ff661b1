// The loop over K. Every warp both fills the ring of stages and multiplies.
//
// The CTA has one barrier for each stage. A warp arrives there with the last MMAs of the previous
// stage still to issue, and their operands in registers. They keep the tensor cores busy while the
// new stage's first weights are read and dequantized:
//
//   MMAs         | barrier | held from before | half 0      | half 1, less the held ones |
//   dequantize   |         | half 0           | half 1      |
//   copies       |                            | refill the previous stage
//
// The loop ends at the barrier because ptxas would otherwise move the held MMAs ahead of it.
// cp.async and ld.shared are both in the generic proxy, so that barrier is the whole hand-over.
#pragma once

#include "common/pipeline.cuh"
#include "ring/loader.cuh"
#include "ring/operands.cuh"

namespace ring {

template <typename Config, typename Operands, int kWidth>
class MainLoop {
 public:
  using Accumulators = typename Config::Accumulators;

  static DEVICE void run(Accumulators& acc, const typename Config::Record& record, const Tile& tile,
                         uint32_t ring, Operands operands) {
    Loader<Config, kWidth> loader(record, tile);
#pragma unroll 1
    for (int index = 0; index < kStages - 1; ++index) loader.fill(ring + index * kStageBytes);

    const uint32_t last_stage = ring + (kStages - 1) * kStageBytes;
    uint32_t stage = ring, previous = last_stage;
    // The first turn's held MMAs add zeros.
    Fragments first[kRowTiles], second[kRowTiles] = {};
    Tokens tokens[kPanels], held[kPanels] = {};
#pragma unroll 1
    for (int k_block = tile.k_begin; k_block < tile.k_end; ++k_block) {
      take_over_from_cp_async<kStages - 2>();
      Weights weights[kRowTiles];
#pragma unroll
      for (int index = 0; index < kRowTiles; ++index) {
        weights[index] = operands.load_weights(stage, index);
      }
      if constexpr (kRefillsFirst) loader.fill(previous);
      multiply<kFirstHeld, kPanels>(acc, second, held);
      prepare_half(first, tokens, operands, weights, stage, 0);
      if constexpr (!kRefillsFirst) loader.fill(previous);
      multiply<0, kPanels>(acc, first, tokens);
      prepare_half(second, held, operands, weights, stage, 1);
      multiply<0, kFirstHeld>(acc, second, held);

      operands.next_block();
      previous = stage;
      stage = stage == last_stage ? ring : stage + kStageBytes;
    }
    multiply<kFirstHeld, kPanels>(acc, second, held);
    // The stages are reused next, and copies of zeros may still be on their way there.
    take_over_from_cp_async<0>();
  }

 private:
  using Weights = typename Operands::Weights;
  using Fragments = typename Operands::Fragments;
  using Tokens = typename Operands::Tokens;
  static constexpr int kRowTiles = Config::kWarpRowTiles, kPanels = kWidth / kPanelTokens;
  static constexpr int kStages = Config::kStages, kStageBytes = Config::kStageBytes;

  static_assert(kStages >= 2);

  // The panels from this one on wait in registers while the warp is at the barrier.
  static constexpr int kMostHeld = 8, kFirstHeld = kPanels > kMostHeld ? kPanels - kMostHeld : 0;

  // ptxas moves no ld.shared across a cp.async, so an early refill delays the first tokens. Only a
  // ring with a single stage in flight gains more than that from starting its copies at once.
  static constexpr bool kRefillsFirst = kStages == 2;

  static DEVICE void prepare_half(Fragments (&fragments)[kRowTiles], Tokens (&tokens)[kPanels],
                                  const Operands& operands, const Weights (&weights)[kRowTiles],
                                  uint32_t stage, int half) {
#pragma unroll
    for (int index = 0; index < kRowTiles; ++index) {
      fragments[index] = operands.fragments(weights[index], half);
    }
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      operands.load_tokens(tokens[panel], stage, half, panel);
    }
  }

  // Panels go in pairs, so that no MMA waits for the one just before it.
  template <int kBegin, int kEnd>
  static DEVICE void multiply(Accumulators& acc, const Fragments (&fragments)[kRowTiles],
                              const Tokens (&tokens)[kPanels]) {
#pragma unroll
    for (int pair = kBegin; pair < kEnd; pair += 2) {
#pragma unroll
      for (int index = 0; index < Operands::kMmas * 2 * kRowTiles; ++index) {
        const int mma = index / (2 * kRowTiles), panel = pair + index / kRowTiles % 2,
                  row_tile = index % kRowTiles;
        if (panel < kEnd)
          Operands::multiply(acc[row_tile] + panel * 4, fragments[row_tile], tokens[panel], mma);
      }
    }
  }
};

// Each width has a loop of its own. A tile runs the narrowest that covers its tokens.
template <typename Config, int kWidth = Config::kNarrowestWidth, typename Operands>
DEVICE void run_main_loop(typename Config::Accumulators& acc, const typename Config::Record& record,
                          const Work& work, uint32_t ring, const Operands& operands) {
  if constexpr (kWidth < Config::kBlockM) {
    if (work.panels * kPanelTokens > kWidth) {
      return run_main_loop<Config, kWidth + Config::kWidthStep>(acc, record, work, ring, operands);
    }
  }
  MainLoop<Config, Operands, kWidth>::run(acc, record, work, ring, operands);
}

}  // namespace ring
