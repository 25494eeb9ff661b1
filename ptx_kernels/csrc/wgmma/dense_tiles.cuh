// The tiles of a plain or dual GEMM, with a short cut for a small one.
//
// No load can start until a CTA has found its first tile. A lone warp takes about 8 cycles for each
// instruction of that search, and 200 for a division. So the host works out all that it can.
#pragma once

#include "common/scheduler.cuh"

namespace wgmma {

// Divides by up to 8. That is exact for dividends below 2^13.
struct SmallDivisor {
  uint32_t value, reciprocal;  // The second is 2^16 / value, rounded up.

  DEVICE uint32_t divide(uint32_t dividend) const { return dividend * reciprocal >> 16; }
};

// `_small_grid` in ptx_kernels/wgmma/launches.py builds this.
struct SmallGrid {
  int tiles;  // 0 unless the GEMM has one matrix, one band of tiles, and few enough of them.
  SmallDivisor token_tiles;
  int m, tile_tokens;
  int k_blocks, k_blocks_per_cta;
};

template <typename Config>
class DenseTiles {
 public:
  DEVICE DenseTiles(const typename Config::Params& params, Share worker, Share split)
      : params_(params), index_(worker.index), workers_(worker.count), part_(split.index) {}

  DEVICE int next_index() { return (index_ += workers_) - workers_; }

  DEVICE bool find(uint32_t index, Tile& tile) const {
    const SmallGrid& grid = params_.grid;
    if (__builtin_expect(index < grid.tiles, true)) {
      const uint32_t column = grid.token_tiles.divide(index);
      tile.batch = tile.matrix = 0;
      tile.is_zero = false;
      tile.shares_weights = grid.token_tiles.value > 1;
      tile.first_column = column * Config::kClusterN;
      tile.first_token = tile.token_begin =
          (index - column * grid.token_tiles.value) * grid.tile_tokens;
      tile.token_end = min(tile.first_token + grid.tile_tokens, grid.m);
    } else {
      const auto& record = params_.table[0];
      if (index >= record.work_end) return false;
      Config::tiling().place_in_group(index, record.group, record.group.count > 1, tile);
    }
    tile.group = 0;
    tile.first_column += part_ * Config::kSecondCtaAt;
    tile.k_begin = Config::kOverlaps ? 0 : part_ * grid.k_blocks_per_cta;
    tile.k_end = min(tile.k_begin + grid.k_blocks_per_cta, grid.k_blocks);
    return true;
  }

 private:
  const typename Config::Params& params_;
  uint32_t index_;
  const uint32_t workers_, part_;
};

}  // namespace wgmma
