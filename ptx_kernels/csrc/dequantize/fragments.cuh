// How a warp reads its weights from a stage in smem, and dequantizes them into an MMA's A fragment.
//
// A warp has 16 weight rows, in two halves of 8: adjacent output columns, or in a dual GEMM the
// gate and up rows of the same columns. Lane 4g + t works on row g of each half.
//
// The three readers have one interface. Call `load` and then `dequantize` for each MMA of a stage
// in turn; `load` does nothing if an earlier call has read that MMA's codes. `Config::Stage` gives
// the byte offsets of the codes and the scales within a stage.
#pragma once

#include "common/scheduler.cuh"
#include "dequantize/fp8.cuh"
#include "ptx/tma.cuh"

using Fragment = uint32_t[4];

// Where a lane's rows lie in a stage.
template <typename Config>
struct WeightRows {
  using Offsets = typename Config::Stage;
  static constexpr int kHalfCodeBytes =
      Config::kGated ? Offsets::b(1) - Offsets::b(0) : 8 * Offsets::kCodeRowBytes;
  static constexpr int kHalfSfBytes = Config::kGated ? Offsets::sfb(1) - Offsets::sfb(0) : 8 * 16;

  // Read anew for each tile. Otherwise the addresses that derive from it would occupy registers
  // throughout the epilogue.
  uint32_t lane = fresh_thread_index() % kWarpSize;
  uint32_t row;    // The first half's row, counted within the tile.
  uint32_t sf_at;  // The offset of that row's scales in the stage's first atom.

  DEVICE WeightRows(const Tile& tile, int row_warp)
      : row(row_warp * 16 / Config::kMatrices + lane / 4) {
    const uint32_t in_atoms = uint32_t(tile.first_column) % kAtomRows + row;
    sf_at =
        Offsets::kSfb + in_atoms / kAtomRows * Offsets::kAtomRowBytes + offset_in_atom(in_atoms);
  }

  // Past K the codes are zero, but the scales may be NaN.
  static DEVICE uint32_t load_scale_pair(uint32_t address, bool inside) {
    const uint32_t bytes = ld_shared_u16(address);
    return Config::kWholeKBlocks || inside ? bytes : 0;
  }
};

// For tokens in their natural order. An MMA wants codes 2t and 2t + 1 of every word in lane t, so
// the four lanes of a row all read the whole row, one atom of K at a time, and each picks its byte.
template <typename Config>
class NaturalWeights {
 public:
  DEVICE NaturalWeights(const WeightRows<Config>& rows, int k) {
    const uint32_t t = rows.lane % 4;
#pragma unroll
    for (int piece = 0; piece < kStagePieces; ++piece) {
      const uint32_t offset = swizzled_offset<Config::Stage::kCodeRowBytes>(rows.row, piece);
      codes_at_[piece] = opaque(Config::Stage::kB + offset);
    }
    sf_at_ = opaque(rows.sf_at + t / 2 * Rows::kHalfSfBytes + t % 2 * 2);
    selector_ = opaque(byte_selector(t));
    k_ = Config::kWholeKBlocks ? k : opaque(k - t % 2 * kPieceK);
  }

  DEVICE void load(uint32_t stage, int k_block, int mma) {
    if (mma % 4) return;
    const int atom = mma / 4;
    const uint32_t bytes = Rows::load_scale_pair(stage + sf_at_ + atom * kAtomBytes,
                                                 k_block * Config::kBlockK + atom * kAtomK < k_);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int piece = index / 2, half = index % 2;
      ld_shared_v4(codes_[half][piece],
                   stage + codes_at_[atom * 2 + piece] + half * Rows::kHalfCodeBytes);
    }
    // All four lanes need the same four pairs of scales, so each converts one and shares it.
    const uint32_t own = dequantize_scales<Config::kMmaFormat>(bytes);
#pragma unroll
    for (int t = 0; t < 4; ++t) scales_[t / 2][t % 2] = __shfl_sync(kAllLanes, own, t, 4);
  }

  template <typename Shift = Shifts>
  DEVICE void dequantize(Fragment& fragment, int mma, Shift shift = {}) const {
    const int piece = mma / 2 % 2, block = mma % 2;
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int half = at % 2;
      fragment[at] =
          dequantize_byte<Config::kMmaFormat>(codes_[half][piece][block * 2 + at / 2], selector_,
                                              broadcast_half(scales_[half][piece], block), shift);
    }
  }

 private:
  using Rows = WeightRows<Config>;
  static constexpr int kStagePieces = Config::kBlockK / kPieceK;

  uint32_t codes_at_[kStagePieces], sf_at_, selector_;
  int k_;
  uint32_t codes_[2][2][4], scales_[2][2];
};

// The loads of the next two readers. Lane t reads only piece t of its rows, and uses all of it.
template <typename Config>
class PieceReader {
 protected:
  DEVICE PieceReader(const WeightRows<Config>& rows, int k) {
    const uint32_t piece = rows.lane % kPieces;
    const uint32_t offset = rows.row * Config::Stage::kCodeRowBytes + piece * kPieceBytes;
    codes_at_ = opaque(Config::Stage::kB + offset);
    sf_at_ = opaque(rows.sf_at + piece / 2 * kAtomBytes + piece % 2 * 2);
    k_ = Config::kWholeKBlocks ? k : opaque(k - piece * kPieceK);
  }

  DEVICE void load_pieces(uint32_t (&scale_bytes)[2], uint32_t stage, int k_block) {
    using Rows = WeightRows<Config>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scale_bytes[half] = Rows::load_scale_pair(stage + sf_at_ + half * Rows::kHalfSfBytes,
                                                k_block * Config::kBlockK < k_);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ld_shared_v4(codes_[half], stage + codes_at_ + half * Rows::kHalfCodeBytes);
    }
  }

  uint32_t codes_[2][4];

 private:
  uint32_t codes_at_, sf_at_;
  int k_;
};

// For permuted 16-bit tokens. A word of codes feeds two MMAs.
template <typename Config>
class PermutedWeights : PieceReader<Config> {
 public:
  DEVICE PermutedWeights(const WeightRows<Config>& rows, int k) : PieceReader<Config>(rows, k) {}

  DEVICE void load(uint32_t stage, int k_block, int mma) {
    if (mma > 0) return;
    this->load_pieces(scales_, stage, k_block);
#pragma unroll
    for (uint32_t& pair : scales_) pair = dequantize_scales<Config::kMmaFormat>(pair);
  }

  template <typename Shift = Shifts>
  DEVICE void dequantize(Fragment& fragment, int mma, Shift shift = {}) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
      dequantize_word<Config::kMmaFormat>(pairs, this->codes_[half][mma / 2],
                                          broadcast_half(scales_[half], mma / 4), shift);
      fragment[half] = pairs[mma % 2 * 2];
      fragment[2 + half] = pairs[mma % 2 * 2 + 1];
    }
  }

 private:
  uint32_t scales_[2];
};

// For e4m3 tokens. A word of codes feeds one MMA.
template <typename Config>
class Fp8Weights : PieceReader<Config> {
 public:
  DEVICE Fp8Weights(const WeightRows<Config>& rows, int k, const float (&row_scales)[2],
                    uint32_t table)
      : PieceReader<Config>(rows, k), table_(table), ones_(opaque(0x3C003C00)) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float reciprocal = power_of_two(-exponent_of(row_scales[half]));
      reciprocals_[half] = cvt_rn_x2<Format::fp16>(reciprocal, reciprocal);
    }
  }

  DEVICE void load(uint32_t stage, int k_block, int mma) {
    if (mma > 0) return;
    uint32_t bytes[2];
    this->load_pieces(bytes, stage, k_block);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      load_fp8_entries(entries_[half], table_,
                       mul_x2<Format::fp16>(cvt_f16x2_e4m3x2(bytes[half]), reciprocals_[half]));
    }
  }

  template <typename Shift = Shifts>
  DEVICE void dequantize(Fragment& fragment, int mma, Shift shift = {}) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      look_up_fp8(fragment[half], fragment[2 + half], this->codes_[half][mma],
                  entries_[half][mma / 2], ones_, shift);
    }
  }

 private:
  uint32_t table_, ones_, reciprocals_[2];
  uint32_t entries_[2][2][2];
};
