// One thread's share of the cp.async copies that fill a stage.
//
// Rows past an edge repeat the last one, and their results are never stored. Whatever lies past the
// tile's end of K is filled with zeros, so the main loop needs no branch for it.
#pragma once

#include "ptx/async_copy.cuh"
#include "ptx/global.cuh"
#include "ring/config.cuh"

namespace ring {

// Copies `kRows` rows of `kRowChunks` chunks each. A thread keeps one column of chunks, and takes
// one row of it in each pass.
template <typename Config, int kRows, int kRowChunks, int kBytes = kChunkBytes>
class RowCopies {
 public:
  static constexpr int kPassRows = Config::kThreads / kRowChunks;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);
  static_assert(Config::kThreads % kRowChunks == 0);

  static DEVICE uint32_t first_row() { return fresh_thread_index() / kRowChunks; }
  static DEVICE uint32_t chunk() { return fresh_thread_index() % kRowChunks; }

  // `source_of(row)` is this thread's chunk in the first block. Its K starts at `own_k` in a block.
  template <typename SourceOf>
  DEVICE RowCopies(uint32_t destination, int own_k, SourceOf source_of)
      : destination_(destination),
        own_k_(own_k),
        in_last_pass_(int(first_row()) < kRows % kPassRows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = source_of(min(first_row() + pass * kPassRows, uint32_t{kRows - 1}));
    }
  }

  // `row_bytes` is the pitch in the stage, and `offset` the bytes from the first block in memory.
  DEVICE void copy(uint32_t stage, int k_left, uint32_t row_bytes, uint32_t offset) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass + 1) * kPassRows <= kRows || in_last_pass_) {
        cp_async_or_zeros<kBytes>(stage + destination_ + pass * kPassRows * row_bytes,
                                  sources_[pass] + offset, own_k_ >= k_left);
      }
    }
  }

 private:
  const uint32_t destination_;
  const int own_k_;
  const bool in_last_pass_;
  GlobalAddress sources_[kPasses];
};

// For a tile of at most kWidth tokens.
template <typename Config, int kWidth>
class Loader {
 public:
  using Record = typename Config::Record;

  DEVICE Loader(const Record& record, const Tile& tile)
      : k_left_(min(record.group.k, tile.k_end * kBlockK) - tile.k_begin * kBlockK),
        codes_(code_copies(record.group, tile)),
        scales_(scale_copies(record.group, tile)),
        tokens_(token_copies(record, tile)),
        token_scales_(token_scale_copies(record.group, tile)) {}

  // Starts the copies of the tile's next block of K, as one cp.async group.
  DEVICE void fill(uint32_t stage) {
    codes_.copy(stage, k_left_, kAtomCodeBytes, blocks_ * (kBlockK / 2));
    scales_.copy(stage, k_left_, Offsets::kAtomRowBytes, blocks_ * Offsets::kAtomRowBytes);
    tokens_.copy(stage, k_left_, Offsets::kTokenRowBytes, blocks_ * kTokenChunks * kChunkBytes);
    if constexpr (Config::kBlockScaled) {
      token_scales_.copy(stage, k_left_, 4, blocks_ * Offsets::kAtomRowBytes);
    }
    cp_async_commit();
    k_left_ -= kBlockK;
    ++blocks_;
  }

 private:
  using Offsets = Stage<Config>;
  static constexpr int kBlockK = Config::kBlockK, kAtoms = Config::kAtoms;
  static constexpr int kStepChunks = Offsets::kTokenRowBytes / kChunkBytes;
  static constexpr int kTokenChunks = Config::kSteps * kStepChunks;
  static constexpr int kAtomChunks = kAtomBytes / kChunkBytes;

  using Codes = RowCopies<Config, Config::kWeightRows, 2 * kAtoms>;
  using Scales = RowCopies<Config, Config::kMatrices * Config::kSfbAtomRows, kAtoms * kAtomChunks>;
  using Tokens = RowCopies<Config, kWidth, kTokenChunks>;
  using TokenScales = RowCopies<Config, kWidth, kAtoms, 4>;
  // A later pass must see the same swizzle as the first.
  static_assert(Codes::kPassRows % 8 == 0 &&
                Tokens::kPassRows % (Config::kBlockScaled ? 8 : 2) == 0);

  static DEVICE Codes code_copies(const Group& group, const Tile& tile) {
    const uint32_t chunk = Codes::chunk(), row_bytes = uint32_t(group.k) / 2;
    const uint32_t in_row = tile.k_begin * (kBlockK / 2) + chunk * kChunkBytes;
    const uint32_t at = Offsets::code_chunk(Codes::first_row(), chunk % 2);
    return Codes(at + chunk / 2 * Offsets::kCodeAtomBytes, chunk * kPieceK, [&](uint32_t row) {
      const uint32_t column = min(tile.first_column + int(row % Config::kBlockN), group.n - 1);
      const uint8_t* data = Config::kGated && row >= Config::kBlockN ? group.b2.data : group.b.data;
      return data + uint64_t{tile.matrix * group.n + column} * row_bytes + in_row;
    });
  }

  static DEVICE Scales scale_copies(const Group& group, const Tile& tile) {
    const uint32_t chunk = Scales::chunk();
    const uint32_t in_row = tile.k_begin * Offsets::kAtomRowBytes + chunk * kChunkBytes;
    const uint32_t at = Offsets::kSfb + fresh_thread_index() * kChunkBytes;
    return Scales(at, chunk / kAtomChunks * kAtomK, [&](uint32_t row) {
      const int column =
          min(tile.first_column + int(row % Config::kSfbAtomRows) * kAtomRows, group.n - 1);
      const uint8_t* scales =
          Config::kGated && row >= Config::kSfbAtomRows ? group.b2.scales : group.b.scales;
      return atoms_of_row(scales, group.n, group.k, tile.matrix, column) + in_row;
    });
  }

  static DEVICE uint32_t row_of_a(const Group& group, const Tile& tile, uint32_t token) {
    const int row = min(tile.first_token + int(token), tile.token_end - 1);
    return Config::kGathered ? group.source_of(row) : row;
  }

  static DEVICE Tokens token_copies(const Record& record, const Tile& tile) {
    const uint32_t chunk = Tokens::chunk();
    const uint32_t in_row = (tile.k_begin * kTokenChunks + chunk) * kChunkBytes;
    const uint32_t at = chunk / kStepChunks * Offsets::kTokenStepBytes +
                        Offsets::token_chunk(Tokens::first_row(), chunk % kStepChunks);
    const uint8_t* matrix =
        record.tokens + int64_t{tile.batch} * record.a_matrix_rows * record.token_row_bytes;
    return Tokens(at, chunk * (kBlockK / kTokenChunks), [&](uint32_t token) {
      return matrix +
             uint64_t{row_of_a(record.group, tile, token)} * uint32_t(record.token_row_bytes) +
             in_row;
    });
  }

  // A tile may start at any token, and may gather them, so each token's scales are copied alone.
  static DEVICE TokenScales token_scale_copies(const Group& group, const Tile& tile) {
    const uint32_t atom = TokenScales::chunk();
    const uint32_t at = Offsets::kSfa + (atom * Config::kBlockM + TokenScales::first_row()) * 4;
    return TokenScales(at, atom * kAtomK, [&](uint32_t token) {
      if constexpr (!Config::kBlockScaled) return GlobalAddress();
      const uint32_t row = row_of_a(group, tile, token);
      return GlobalAddress(atoms_of_row(group.a.scales, group.m, group.k, tile.batch, row) +
                           (tile.k_begin * kAtoms + atom) * kAtomBytes + offset_in_atom(row));
    });
  }

  int k_left_;
  uint32_t blocks_ = 0;
  Codes codes_;
  Scales scales_;
  Tokens tokens_;
  TokenScales token_scales_;
};

}  // namespace ring
