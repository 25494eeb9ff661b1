// The epilogue's arithmetic and stores where a tmem lane is a token: each thread writes one row.
#pragma once

#include "ptx/vectors.cuh"
#include "tcgen05/config.cuh"

namespace tcgen05 {

// A run is the columns that a thread stores together: one 32-byte sector of 16-bit values.
constexpr int kRunColumns = 16;

template <Format kFormat>
DEVICE void store_whole_run(uint8_t* address, const float (&values)[kRunColumns]) {
  constexpr int kWords = kRunColumns * kBytesOf<kFormat> / 4;
  uint32_t words[kWords];
#pragma unroll
  for (int index = 0; index < kWords; ++index) {
    if constexpr (kFormat == Format::fp32) {
      words[index] = __float_as_uint(values[index]);
    } else {
      words[index] = cvt_rn_x2<kFormat>(values[2 * index], values[2 * index + 1]);
    }
  }
  if (reinterpret_cast<uint64_t>(address) % 32 == 0) {
#pragma unroll
    for (int at = 0; at < kWords; at += 8) st_global_v8(address + 4 * at, words + at);
  } else {
#pragma unroll
    for (int at = 0; at < kWords; at += 4) st_global_v4(address + 4 * at, words + at);
  }
}

template <typename Config>
class RowWriter {
 public:
  // The scales and biases of a chunk's columns. Each lane holds those of one column.
  struct Factors {
    Channel channels[Config::kMatrices];
  };

  DEVICE RowWriter(const typename Config::Record& record, const Tile& tile)
      : group_(record.group),
        tile_(tile),
        token_(Cta<Config>::first_token(tile) + threadIdx.x),
        token_scale_(Finish::load_token_scale(group_, tile, token_)),
        nvfp4_(record) {
    // Otherwise every chunk would wait for L2, since a 16-bit bias is converted as it is loaded.
    const int column = tile.first_column + threadIdx.x * Config::kBlockN / kTmemLanes;
    Finish::template prefetch<true>(group_, tile, column);
  }

  // The warp has output only in this many chunks, from the first.
  DEVICE int chunks_in_use() const {
    const int columns = min(group_.n - tile_.first_column, Config::kBlockN);
    return __any_sync(kAllLanes, owns_token()) ? ceil_div(columns, kChunkColumns) : 0;
  }

  DEVICE Factors load_factors(int chunk) const {
    // Lanes past N repeat the last column, so that each holds the scale if all columns share one.
    const int column = min(first_column(chunk) + lane_index(), group_.n - 1);
    Factors factors;
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      factors.channels[which] = Finish::load_channel(group_, tile_, which, column);
    }
    return factors;
  }

  // The whole warp calls this.
  DEVICE void write(int chunk, const Factors& factors, typename Config::Chunk& acc) const {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      apply_channels(which, factors.channels[which], acc[which]);
    }
#pragma unroll
    for (int at = 0; at < kChunkColumns; at += kRunColumns) {
      write_run(first_column(chunk) + at, acc[0] + at, acc[1] + at);
    }
  }

 private:
  using Finish = Epilogue<Config>;
  static constexpr int kChunkColumns = Config::kChunkColumns;

  DEVICE bool owns_token() const { return tile_.token_begin <= token_ && token_ < tile_.token_end; }

  DEVICE int first_column(int chunk) const { return tile_.first_column + chunk * kChunkColumns; }

  DEVICE void apply_channels(int which, Channel own, float (&values)[kChunkColumns]) const {
    if (group_.bias_of(which).data == nullptr && group_.weights(which).row_stride == 0) {
#pragma unroll
      for (float& value : values) value = Finish::affine(value, token_scale_, own);
      return;
    }
#pragma unroll
    for (int at = 0; at < kChunkColumns; ++at) {
      const Channel channel{__shfl_sync(kAllLanes, own.scale, at),
                            __shfl_sync(kAllLanes, own.bias, at)};
      values[at] = Finish::affine(values[at], token_scale_, channel);
    }
  }

  DEVICE void write_run(int column, const float* first, const float* up) const {
    const int columns_left = group_.n - column;
    if (!owns_token() || columns_left <= 0) return;
    float values[kRunColumns];
#pragma unroll
    for (int index = 0; index < kRunColumns; ++index) {
      values[index] = Finish::activated(group_, first[index], up[index]);
    }
    if constexpr (Config::kQuantizesOut) {
      Vector block[kBlockVectors];
#pragma unroll
      for (int pair = 0; pair < kRunColumns / 2; ++pair) {
        block[pair / 4][pair % 4] =
            cvt_rn_x2<Config::kOutFormat>(values[2 * pair], values[2 * pair + 1]);
      }
      nvfp4_.store(block, token_, column);
    } else {
      store_run(values, column, columns_left);
    }
  }

  DEVICE void store_run(const float (&values)[kRunColumns], int column, int columns_left) const {
    uint8_t* address = Finish::address(group_, tile_, token_, column);
    if (columns_left >= kRunColumns && reinterpret_cast<uint64_t>(address) % 16 == 0) {
      return store_whole_run<Config::kOutFormat>(address, values);
    }
#pragma unroll
    for (int index = 0; index < kRunColumns; ++index) {
      if (index >= columns_left) break;
      store_float<Config::kOutFormat>(address, index, values[index]);
    }
  }

  const Group& group_;
  const Tile& tile_;
  const int token_;
  const float token_scale_;
  const Nvfp4Writer<Config> nvfp4_;
};

}  // namespace tcgen05
