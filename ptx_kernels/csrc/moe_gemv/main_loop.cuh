// A warp's share of one expert's K. Weights go from global memory straight to registers.
#pragma once

#include "moe_gemv/token.cuh"
#include "ptx/mma.cuh"

namespace gemv {

template <typename Config>
class MainLoop {
 public:
  // Works out the addresses in the first expert, which needs no wait for the picks.
  DEVICE MainLoop(const Params& params, const Place<Config>& place) {
    const Group& group = params.group;
    const uint32_t row = lane_index() / kPieces;
    stride_ = params.k_warps;
    block_ = place.k_warp;
    end_ = ceil_div(group.k, kBlockK);
    const uint32_t piece = block_ * kPieces + lane_index() % kPieces;
    lane_end_ = (uint32_t(group.k) / kPieceK + 3 - lane_index() % kPieces) / kPieces;
#pragma unroll
    for (int run = 0; run < Config::kAllRuns; ++run) {
      const Operand& operand = group.weights(run / Config::kRuns);
      // Rows past N repeat the last, and their results are dropped.
      const int64_t index = min(place.column(run, row), group.n - 1);
      codes_[run] = operand.data + index * (uint32_t(group.k) / 2) + piece * kPieceBytes;
      if (run % Config::kRuns == 0) {
        scales_[run / Config::kRuns] =
            atoms_of_row(operand.scales, group.n, group.k, 0, place.first_column) +
            piece / 2 * kAtomBytes + offset_in_atom(place.column(0, row));
      }
    }
  }

  // Starts the loads of the first blocks. With `tile.is_zero`, nothing is ever read.
  DEVICE void start(const Group& group, const Tile& tile) {
    if (tile.is_zero) end_ = lane_end_ = 0;
    const uint32_t atoms = ceil_div(group.n, kAtomRows) * tile.matrix;
#pragma unroll
    for (GlobalAddress& address : codes_)
      address = address.plus_product(uint32_t(group.k) / 2, tile.matrix * group.n);
#pragma unroll
    for (GlobalAddress& address : scales_)
      address = address.plus_product(ceil_div(group.k, kAtomK) * kAtomBytes, atoms);
#pragma unroll
    for (int at = 0; at < Config::kDepth; ++at) load(held_[at], block_ + at * stride_);
  }

  // Every column of the MMA has the same token, so all four lanes of a row get its sums.
  DEVICE void run(float (&sums)[Config::kAllRuns], uint32_t token) {
    Accumulators acc = {};
    token += lane_index() % kPieces * 16;
#pragma unroll 1
    while (block_ < end_) {
#pragma unroll
      for (int at = 0; at < Config::kDepth; ++at) {
        if (at > 0 && block_ >= end_) break;
        multiply(acc, held_[at], token + block_ * kTokenBlockBytes);
        load(held_[at], block_ + Config::kDepth * stride_);
        block_ += stride_;
      }
    }
#pragma unroll
    for (int run = 0; run < Config::kAllRuns; ++run) {
      sums[run] = acc[run / 2][0][run % 2 * 2];
      if constexpr (kChains == 2) sums[run] += acc[run / 2][1][run % 2 * 2];
    }
  }

 private:
  // With a single accumulator, each MMA would wait for the one before.
  static constexpr int kChains = Config::kAllRuns == 2 ? 2 : 1;
  using Accumulators = float[Config::kAllRuns / 2][kChains][4];

  // A lane's piece of one row of each run.
  struct Weights {
    uint32_t codes[Config::kAllRuns][4];
    uint32_t scales[Config::kMatrices][Config::kRuns];
  };

  DEVICE void load(Weights& weights, uint32_t block) {
    if (block >= lane_end_) return;
    // As in ptx_kernels/weight_caching.py. Picks that share an expert read it at the same time.
    const uint64_t policy = createpolicy(TARGET_ARCH == 900);
#pragma unroll
    for (int run = 0; run < Config::kAllRuns; ++run) {
      if (run % Config::kRuns == 0) {
        scales_[run / Config::kRuns].load_from_l2(weights.scales[run / Config::kRuns], policy);
        scales_[run / Config::kRuns] += stride_ * (kBlockK / kAtomK * kAtomBytes);
      }
      codes_[run].load_from_l2(weights.codes[run], policy);
      codes_[run] += stride_ * (kBlockK / 2);
    }
  }

  DEVICE void multiply(Accumulators& acc, const Weights& weights, uint32_t token) const {
    // A piece past K was not loaded. It gets scales of zero, whatever its registers hold.
    const uint32_t own_bytes = block_ < lane_end_ ? (lane_index() % 2 ? 0x32 : 0x10) : 0x44;
    uint32_t scales[Config::kAllRuns];
#pragma unroll
    for (int run = 0; run < Config::kAllRuns; ++run) {
      const uint32_t four = weights.scales[run / Config::kRuns][run % Config::kRuns];
      scales[run] = dequantize_scales<Config::kMmaFormat>(__byte_perm(four, 0, own_bytes));
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t token_pairs[4];
      ld_shared_v4(token_pairs, token + word * kTokenWordBytes);
#pragma unroll
      for (int run = 0; run < Config::kAllRuns; run += 2) {
        uint32_t upper[4], lower[4];
        dequantize_word<Config::kMmaFormat>(upper, weights.codes[run][word],
                                            broadcast_half(scales[run], word / 2));
        dequantize_word<Config::kMmaFormat>(lower, weights.codes[run + 1][word],
                                            broadcast_half(scales[run + 1], word / 2));
#pragma unroll
        for (int p = 0; p < 4; p += 2) {
          mma_sync<Config::kMmaFormat>(acc[run / 2][p / 2 % kChains],
                                       {upper[p], lower[p], upper[p + 1], lower[p + 1]},
                                       token_pairs + p);
        }
      }
    }
  }

  GlobalAddress codes_[Config::kAllRuns], scales_[Config::kMatrices];
  Weights held_[Config::kDepth] = {};
  // In blocks of K. A lane's end is before the warp's if its piece of the last block lies past K.
  uint32_t block_, stride_, end_, lane_end_;
};

}  // namespace gemv
