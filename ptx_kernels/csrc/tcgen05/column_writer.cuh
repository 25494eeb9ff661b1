// The epilogue's arithmetic and stores with kSwapAb, where a tmem lane is a weight row: each thread
// writes one column of the output, and a warp stores 32 adjacent values of each token.
#pragma once

#include "common/transpose.cuh"
#include "tcgen05/config.cuh"

namespace tcgen05 {

// Transposes the 16x16 matrix of 16-bit values that each half of a warp holds. A lane comes with
// one column, as pairs of rows, and leaves with one row, as pairs of columns.
DEVICE void transpose_in_half_warps(uint32_t (&pairs)[8]) {
#pragma unroll
  for (uint32_t& pair : pairs) {
    pair =
        __byte_perm(pair, __shfl_xor_sync(kAllLanes, pair, 1), lane_index() % 2 ? 0x3276 : 0x5410);
  }
  transpose_across_lanes<2>(pairs);
}

// It is used as RowWriter is. Here a chunk's tmem columns are tokens.
template <typename Config>
class ColumnWriter {
 public:
  struct Factors {
    float token_scale;
  };

  DEVICE ColumnWriter(const typename Config::Record& record, const Tile& tile)
      : group_(record.group),
        tile_(tile),
        column_(tile.first_column + threadIdx.x),
        nvfp4_(record) {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      channels_[which] = Finish::load_channel(group_, tile, which, column_);
    }
  }

  DEVICE int chunks_in_use() const {
    const int tokens = tile_.token_end - tile_.first_token;
    return __any_sync(kAllLanes, column_ < group_.n) ? ceil_div(tokens, kChunkColumns) : 0;
  }

  DEVICE Factors load_factors(int chunk) const {
    return {Finish::load_token_scale(group_, tile_, first_token(chunk) + lane_index())};
  }

  DEVICE void write(int chunk, const Factors& factors, const typename Config::Chunk& acc) const {
    if constexpr (Config::kQuantizesOut) {
      write_nvfp4(chunk, factors, acc);
    } else {
      write_floats(chunk, factors, acc);
    }
  }

 private:
  using Finish = Epilogue<Config>;
  static constexpr int kChunkColumns = Config::kChunkColumns;

  DEVICE int first_token(int chunk) const { return tile_.first_token + chunk * kChunkColumns; }

  // This lane's output for the chunk's token `at`.
  DEVICE float value(int at, const Factors& factors, const typename Config::Chunk& acc) const {
    const float token_scale =
        Config::kARowScales ? __shfl_sync(kAllLanes, factors.token_scale, at) : factors.token_scale;
    float values[2] = {};
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      values[which] = Finish::affine(acc[which][at], token_scale, channels_[which]);
    }
    return Finish::activated(group_, values[0], values[1]);
  }

  DEVICE void write_floats(int chunk, const Factors& factors,
                           const typename Config::Chunk& acc) const {
    // Tokens are taken several at a time, so that their latencies overlap.
    constexpr int kAtOnce = 4;
    const int tokens_left = tile_.token_end - first_token(chunk);
    uint8_t* address = Finish::address(group_, tile_, first_token(chunk), column_);
#pragma unroll
    for (int at = 0; at < kChunkColumns; ++at) {
      if (at % kAtOnce == 0 && at >= tokens_left) break;
      const float result = value(at, factors, acc);
      if (at < tokens_left && column_ < group_.n) {
        store_float<Config::kOutFormat>(address, int64_t{at} * group_.n, result);
      }
    }
  }

  // The warp's 16 tokens by 32 columns are one block for each lane.
  DEVICE void write_nvfp4(int chunk, const Factors& factors,
                          const typename Config::Chunk& acc) const {
    static_assert(kChunkColumns == kBlockValues);
    uint32_t pairs[kChunkColumns / 2];
#pragma unroll
    for (int at = 0; at < kChunkColumns; at += 2) {
      const float even = value(at, factors, acc), odd = value(at + 1, factors, acc);
      pairs[at / 2] = cvt_rn_x2<Config::kOutFormat>(even, odd);
    }
    transpose_in_half_warps(pairs);
    const int token = first_token(chunk) + lane_index() % kBlockValues;
    if (token < tile_.token_end && column_ < group_.n) {
      nvfp4_.store(
          {{pairs[0], pairs[1], pairs[2], pairs[3]}, {pairs[4], pairs[5], pairs[6], pairs[7]}},
          token, column_ - lane_index() % kBlockValues);
    }
  }

  const Group& group_;
  const Tile& tile_;
  const int column_;
  const Nvfp4Writer<Config> nvfp4_;
  Channel channels_[Config::kMatrices];
};

}  // namespace tcgen05
