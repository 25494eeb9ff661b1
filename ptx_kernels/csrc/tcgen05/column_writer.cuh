// The epilogue's arithmetic and stores with kSwapAb, where a tmem lane is a weight row: each thread
// writes one column of the output, and a warp stores 32 adjacent values of each token.
#pragma once

#include "tcgen05/config.cuh"

namespace tcgen05 {

// It is used as RowWriter is. Here a chunk's tmem columns are tokens.
template <typename Config>
class ColumnWriter {
 public:
  struct Factors {
    float token_scale;
  };

  DEVICE ColumnWriter(const Group& group, const Tile& tile)
      : group_(group), tile_(tile), column_(tile.first_column + threadIdx.x) {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      channels_[which] = Finish::load_channel(group, tile, which, column_);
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
    // Tokens are taken several at a time, so that their latencies overlap.
    constexpr int kAtOnce = 4;
    const int tokens_left = tile_.token_end - first_token(chunk);
    uint8_t* address = Finish::address(group_, tile_, first_token(chunk), column_);
#pragma unroll
    for (int at = 0; at < kChunkColumns; ++at) {
      if (at % kAtOnce == 0 && at >= tokens_left) break;
      const float token_scale = Config::kARowScales
                                    ? __shfl_sync(kAllLanes, factors.token_scale, at)
                                    : factors.token_scale;
      float values[2] = {};
#pragma unroll
      for (int which = 0; which < Config::kMatrices; ++which) {
        values[which] = Finish::affine(acc[which][at], token_scale, channels_[which]);
      }
      const float value = Finish::activated(group_, values[0], values[1]);
      if (at < tokens_left && column_ < group_.n) {
        store_float<Config::kOutFormat>(address, int64_t{at} * group_.n, value);
      }
    }
  }

 private:
  using Finish = Epilogue<Config>;
  static constexpr int kChunkColumns = Config::kChunkColumns;

  DEVICE int first_token(int chunk) const { return tile_.first_token + chunk * kChunkColumns; }

  const Group& group_;
  const Tile& tile_;
  const int column_;
  Channel channels_[Config::kMatrices];
};

}  // namespace tcgen05
