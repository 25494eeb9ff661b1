// The work of one CTA: whole tiles, its share of a tile's K, or its share of the stream-K tiles.
#pragma once

#include "dequantize/e2m1.cuh"
#include "stream_k/partition.cuh"

struct Work : Tile {
  uint32_t panels;
  int slot;  // Where its partial sums go. Negative if this CTA writes the output itself.
};

template <typename Config, typename Tiles = TileScheduler<Config>>
class StreamKScheduler {
 public:
  DEVICE StreamKScheduler(const StreamK& stream_k, const Tiles& tiles)
      : stream_k_(stream_k), tiles_(tiles) {
    if (streams()) position_ = stream_k_.start_of(blockIdx.x);
  }

  DEVICE bool next(Work& work) {
    int index = tiles_.next_index();
    const bool streamed = streams() && index >= stream_k_.first_tile;
    work.slot = -1;
    int k_begin = 0, k_end = 0;
    if (streamed) {
      const uint32_t end = stream_k_.start_of(blockIdx.x + 1);
      if (position_ >= end) return false;
      const uint32_t tile = position_ / stream_k_.k_blocks, start = tile * stream_k_.k_blocks;
      k_begin = position_ - start;
      k_end = min(end - start, stream_k_.k_blocks);
      position_ = start + k_end;
      index = stream_k_.first_tile + tile;
      work.slot = blockIdx.x + tile;
    }
    if (!as_uniform(tiles_.find(index, work))) return false;
    work.k_begin = as_uniform(streamed ? k_begin : work.k_begin);
    work.k_end = as_uniform(streamed ? k_end : work.k_end);
    work.panels = as_uniform(ceil_div(work.token_end - work.first_token, kPanelTokens));
    return true;
  }

 private:
  DEVICE bool streams() const { return Config::kCanStream && stream_k_.workers > 0; }

  // A loop over uniform values keeps its state, and the descriptors, in uniform registers.
  static DEVICE uint32_t as_uniform(uint32_t value) {
    return Config::kForm == Form::dense ? value : uniform(value);
  }

  const StreamK& stream_k_;
  Tiles tiles_;
  uint32_t position_ = 0;
};
