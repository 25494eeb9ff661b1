// How a warp turns a stage into MMA operands. There is one class for each kind of MMA.
//
// They have one interface. A step has two halves. `load_weights` reads a step of one tile of 16
// weight rows, and `fragments` makes the A operands of one half from that. `load_tokens` reads one
// half of a panel, and `multiply` issues the MMAs.
//
// K may be visited in any order if both operands agree. So where the MMA applies no scales itself,
// lane 4g + t takes all 16 values of block t of an atom, in the weights and in the tokens alike. It
// then needs one scale for each row, and reads its tokens as they are stored, with no ldmatrix.
#pragma once

#include "epilogue/warp.cuh"
#include "ring/config.cuh"

namespace ring {

// Where a lane's first weight row of each row tile lies in a stage, and its first token. The second
// row is 8 further on, or in a dual GEMM the same row of the up matrix.
template <typename Config>
class LaneOffsets {
 protected:
  using Offsets = Stage<Config>;
  static constexpr int kTileColumns = kMmaRows / Config::kMatrices;
  static constexpr int kSecondRow = Config::kGated ? Config::kBlockN : 8;
  static constexpr int kSecondScales =
      Config::kGated ? Config::kSfbAtomRows * Offsets::kAtomRowBytes : 8 * 16;

  DEVICE LaneOffsets(const Tile& tile, int k, uint32_t row_warp, uint32_t k_warp)
      : step_(k_warp),
        first_row_(row_warp * Config::kWarpRowTiles * kTileColumns),
        k_left_(k - tile.k_begin * Config::kBlockK - step_ * Config::kStepK) {
#pragma unroll
    for (int index = 0; index < Config::kWarpRowTiles; ++index) {
      const uint32_t row =
          uint32_t(tile.first_column) % kAtomRows + first_row_ + index * kTileColumns + g_;
      scales_at_[index] = Offsets::kSfb + row / kAtomRows * Offsets::kAtomRowBytes +
                          step_ * Config::kStepAtoms * kAtomBytes + offset_in_atom(row);
    }
  }

  DEVICE uint32_t code_chunk(uint32_t row, uint32_t chunk) const {
    return Offsets::code_chunk(first_row_ + row, chunk) +
           step_ * Config::kStepAtoms * Offsets::kCodeAtomBytes;
  }

  DEVICE uint32_t token_chunk(uint32_t chunk) const {
    return Offsets::token_chunk(g_, chunk) + step_ * Offsets::kTokenStepBytes;
  }

  static DEVICE constexpr int codes_of(int atom, int row_tile) {
    return atom * Offsets::kCodeAtomBytes + row_tile * kTileColumns * kAtomCodeBytes;
  }

  static DEVICE constexpr int tokens_of(int panel) {
    return panel * kPanelTokens * Offsets::kTokenRowBytes;
  }

  // If K ends inside an atom, the atom's last two scales are padding, and may be NaN.
  DEVICE bool is_padded(int atom) const {
    return !Config::kWholeAtoms && (atom + 1) * kAtomK > k_left_;
  }

  const uint32_t g_ = fresh_thread_index() % kWarpSize / 4, t_ = fresh_thread_index() % 4;
  const uint32_t step_;  // Which of a stage's steps is this warp's.
  const uint32_t first_row_;
  int k_left_;
  uint32_t scales_at_[Config::kWarpRowTiles];

 public:
  DEVICE void next_block() { k_left_ -= Config::kBlockK; }
};

// Reads block t of both of a lane's rows.
template <typename Config>
class BlockReader : public LaneOffsets<Config> {
 protected:
  using Base = LaneOffsets<Config>;

  DEVICE BlockReader(const Tile& tile, int k, uint32_t row_warp, uint32_t k_warp)
      : Base(tile, k, row_warp, k_warp),
        codes_at_(opaque(this->code_chunk(this->g_, this->t_ / 2) + this->t_ % 2 * 8)) {
#pragma unroll
    for (uint32_t& offset : this->scales_at_) offset = opaque(offset + this->t_);
  }

  // Returns the two e4m3 scales.
  DEVICE uint32_t load_blocks(uint32_t (&codes)[2][2], uint32_t stage, int atom,
                              int row_tile) const {
    const uint32_t scales = stage + this->scales_at_[row_tile] + atom * kAtomBytes;
    const uint32_t first = ld_shared_u8(scales),
                   second = ld_shared_u8(scales + Base::kSecondScales);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      ld_shared_v2(codes[row], stage + codes_at_ + Base::codes_of(atom, row_tile) +
                                   row * Base::kSecondRow * kAtomCodeBytes);
    }
    return this->is_padded(atom) && this->t_ >= 2 ? 0 : second * 256 + first;
  }

 private:
  const uint32_t codes_at_;
};

// Weights are dequantized to 16 bits. A half is one word of each row, which feeds two MMAs.
template <typename Config>
class HalfPrecision : public BlockReader<Config> {
 public:
  struct Weights {
    uint32_t codes[2][2], scales;
  };
  struct Fragments {
    uint32_t pairs[2][4];
  };
  using Tokens = uint32_t[4];

  DEVICE HalfPrecision(const Tile& tile, int k, uint32_t row_warp, uint32_t k_warp,
                       const WarpEpilogue<Config>*, uint32_t)
      : BlockReader<Config>(tile, k, row_warp, k_warp),
        tokens_at_{opaque(this->token_chunk(this->t_ * 2)),
                   opaque(this->token_chunk(this->t_ * 2 + 1))} {}

  DEVICE Weights load_weights(uint32_t stage, int row_tile) const {
    Weights weights;
    weights.scales =
        dequantize_scales_in_order<kFormat>(this->load_blocks(weights.codes, stage, 0, row_tile));
    return weights;
  }

  DEVICE Fragments fragments(const Weights& weights, int half) const {
    Fragments result;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      dequantize_word_in_order<kFormat>(result.pairs[row], weights.codes[row][half],
                                        broadcast_half(weights.scales, row));
    }
    return result;
  }

  DEVICE void load_tokens(Tokens& tokens, uint32_t stage, int half, int panel) const {
    ld_shared_v4(tokens, stage + tokens_at_[half] + this->tokens_of(panel));
  }

  static constexpr int kMmas = 2;
  static DEVICE void multiply(float* acc, const Fragments& a, const Tokens& b, int mma) {
    const int p = 2 * mma;
    mma_sync<kFormat>(acc, {a.pairs[0][p], a.pairs[1][p], a.pairs[0][p + 1], a.pairs[1][p + 1]},
                      b + p);
  }

 private:
  static constexpr Format kFormat = Config::kMmaFormat;
  const uint32_t tokens_at_[2];
};

// Weights are rounded to e4m3, by a table in smem. A half is one atom, which feeds two MMAs.
template <typename Config>
class Fp8 : public BlockReader<Config> {
 public:
  struct Weights {
    uint32_t codes[2][2][2], scales[2];
  };
  struct Fragments {
    uint32_t of_mma[2][4];
  };
  using Tokens = uint32_t[4];

  DEVICE Fp8(const Tile& tile, int k, uint32_t row_warp, uint32_t k_warp,
             const WarpEpilogue<Config>* epilogues, uint32_t table)
      : BlockReader<Config>(tile, k, row_warp, k_warp),
        tokens_at_{opaque(this->token_chunk(this->t_)), opaque(this->token_chunk(this->t_ + 4))},
        table_(table) {
#pragma unroll
    for (int index = 0; index < Config::kWarpRowTiles; ++index) {
      const auto& [first, second] = epilogues[index].fp8_row_scales;
      reciprocals_[index] = cvt_rn_x2<Format::fp16>(power_of_two(-exponent_of(first)),
                                                    power_of_two(-exponent_of(second)));
    }
  }

  DEVICE Weights load_weights(uint32_t stage, int row_tile) const {
    Weights weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t bytes = this->load_blocks(weights.codes[half], stage, half, row_tile);
      weights.scales[half] = mul_x2<Format::fp16>(cvt_f16x2_e4m3x2(bytes), reciprocals_[row_tile]);
    }
    return weights;
  }

  DEVICE Fragments fragments(const Weights& weights, int half) const {
    uint32_t entries[2][2];
    load_fp8_entries(entries, table_, weights.scales[half]);
    Fragments result;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int mma = index / 2, row = index % 2;
      look_up_fp8(result.of_mma[mma][row], result.of_mma[mma][2 + row],
                  weights.codes[half][row][mma], entries[row], ones_);
    }
    return result;
  }

  DEVICE void load_tokens(Tokens& tokens, uint32_t stage, int half, int panel) const {
    ld_shared_v4(tokens, stage + tokens_at_[half] + this->tokens_of(panel));
  }

  static constexpr int kMmas = 2;
  static DEVICE void multiply(float* acc, const Fragments& a, const Tokens& b, int mma) {
    mma_sync_e4m3(acc, a.of_mma[mma], b + 2 * mma);
  }

 private:
  const uint32_t tokens_at_[2], table_, ones_ = opaque(0x3C003C00);
  uint32_t reciprocals_[Config::kWarpRowTiles];
};

// Both operands stay NVFP4, in the order of K that the MMA defines. A half is one atom and one MMA.
template <typename Config>
class BlockScaled : public LaneOffsets<Config> {
  using Base = LaneOffsets<Config>;

 public:
  struct Fragments {
    uint32_t codes[4], scales;
  };
  struct Weights {
    Fragments halves[2];
  };
  struct Tokens {
    uint32_t codes[2], scales;
  };

  DEVICE BlockScaled(const Tile& tile, int k, uint32_t row_warp, uint32_t k_warp,
                     const WarpEpilogue<Config>*, uint32_t)
      : Base(tile, k, row_warp, k_warp) {
    // Lane 8i + r names row r of matrix i for ldmatrix.
    const uint32_t lane = fresh_thread_index() % kWarpSize;
    codes_at_ = opaque(this->code_chunk(lane / 8 % 2 * Base::kSecondRow + lane % 8, lane / 16));
    // The MMA takes the first row's scales from lane 4g, and the second row's from lane 4g + 1.
#pragma unroll
    for (uint32_t& offset : this->scales_at_)
      offset = opaque(offset + lane % 2 * Base::kSecondScales);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      tokens_at_[half] = opaque(Base::Offsets::token_chunk(lane % 8, half * 2 + lane / 8 % 2) +
                                this->step_ * Base::Offsets::kTokenStepBytes);
    }
    token_scales_at_ =
        opaque(Base::Offsets::kSfa + (this->step_ * 2 * Config::kBlockM + this->g_) * 4);
  }

  DEVICE Weights load_weights(uint32_t stage, int row_tile) const {
    Weights weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ldmatrix_x4(weights.halves[half].codes, stage + codes_at_ + Base::codes_of(half, row_tile));
      weights.halves[half].scales =
          load_scales(stage + this->scales_at_[row_tile] + half * kAtomBytes, half);
    }
    return weights;
  }

  DEVICE Fragments fragments(const Weights& weights, int half) const {
    return weights.halves[half];
  }

  DEVICE void load_tokens(Tokens& tokens, uint32_t stage, int half, int panel) const {
    ldmatrix_x2(tokens.codes, stage + tokens_at_[half] + this->tokens_of(panel));
    tokens.scales = load_scales(
        stage + token_scales_at_ + (half * Config::kBlockM + panel * kPanelTokens) * 4, half);
  }

  static constexpr int kMmas = 1;
  static DEVICE void multiply(float* acc, const Fragments& a, const Tokens& b, int) {
    mma_sync_nvfp4(acc, a.codes, a.scales, b.codes, b.scales);
  }

 private:
  DEVICE uint32_t load_scales(uint32_t address, int atom) const {
    return ld_shared_u32(address) & (this->is_padded(atom) ? 0xFFFF : ~0u);
  }

  uint32_t codes_at_, tokens_at_[2], token_scales_at_;
};

}  // namespace ring
