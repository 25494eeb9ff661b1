// Which output tiles a persistent worker computes. A token is a row of `a` and of the output.
// core/schedule.py counts the same tiles on the host.
#pragma once

#include "common/group.cuh"

struct Tile {
  int group;         // Index in the group table.
  int batch;         // Matrix of `a` and of the output.
  int matrix;        // Matrix of `b`.
  int first_column;  // A column of the output, and so a row of `b`.
  int first_token;   // Aligned, so it may lie before token_begin.
  int token_begin;   // Only tokens in [token_begin, token_end) are this tile's to write.
  int token_end;
  bool is_zero;         // The tokens belong to no expert: nothing is read, and zeros are written.
  bool shares_weights;  // Tiles with other tokens read the same rows of `b`.
  int k_begin, k_end;   // The worker's share of the main loop, in blocks of K.
};

// How an output is cut into tiles, and the order in which they are visited.
struct Tiling {
  uint32_t block_m, block_n;
  // Tokens that need several tiles are cut into equal ones, in multiples of this.
  uint32_t m_step = block_m;
  uint32_t m_alignment = 1;        // An expert's first tile starts at a multiple of this.
  uint32_t n_alignment = block_n;  // The tiles cover N rounded up to this.
  uint32_t lowest_m = block_m;     // With few experts, the scheduler may lower `block_m` to this.

  // Workers that run together share this many token tiles, so that both operands stay in L2.
  static constexpr uint32_t kBand = 8;

  DEVICE uint32_t column_tiles(int n) const {
    if (n_alignment % block_n) return ceil_div(round_up(n, n_alignment), block_n);
    return ceil_div(n, n_alignment) * (n_alignment / block_n);
  }

  DEVICE int aligned(uint32_t token) const { return token / m_alignment * m_alignment; }

  // Tile `index` among those that cover tokens [begin, end) by n columns.
  DEVICE void place(uint32_t index, int begin, int end, int n, Tile& tile) const {
    tile.first_token = aligned(begin);
    const uint32_t span = end - tile.first_token;
    uint32_t tokens = block_m;
    tile.shares_weights = span > block_m;
    if (span > block_m) {
      const uint32_t token_tiles = ceil_div(span, block_m);
      if (m_step < block_m) tokens = round_up(ceil_div(span, token_tiles), m_step);
      uint32_t band_start = 0;
      if (token_tiles > kBand) {
        band_start = index / (kBand * column_tiles(n)) * kBand;
        index -= band_start * column_tiles(n);
      }
      const uint32_t band = min(kBand, token_tiles - band_start);
      tile.first_token += (band_start + index % band) * tokens;
      index /= band;
    }
    tile.first_column = index * block_n;
    tile.token_begin = max(begin, tile.first_token);
    tile.token_end = min(end, int(tile.first_token + tokens));
  }

  // Tile `index` of a group that has no experts.
  DEVICE void place_in_group(uint32_t index, const Group& group, bool batched, Tile& tile) const {
    tile.batch = 0;
    if (batched) {
      const uint32_t per_matrix = ceil_div(group.m, block_m) * column_tiles(group.n);
      tile.batch = index / per_matrix;
      index -= tile.batch * per_matrix;
    }
    tile.matrix = tile.batch;
    tile.is_zero = false;
    place(index, 0, group.m, group.n, tile);
  }
};

// A worker's index among all workers, or a CTA's among those that split a tile's K.
struct Share {
  uint32_t index = 0, count = 1;
};

// Every warp keeps its own scheduler, so that warp roles agree without talking. All lanes call it
// together. Config gives the ProblemOptions, the Table, the tiling() and kBlockK.
template <typename Config>
class TileScheduler {
 public:
  using Table = typename Config::Table;

  DEVICE TileScheduler(const Table& table, Share worker, Share split = {})
      : table_(table), worker_(worker), split_(split) {}

  DEVICE bool next(Tile& tile) { return find(next_index(), tile); }

  DEVICE int next_index() {
    const int index = wave_start_ + worker_.index;
    wave_start_ += worker_.count;
    // Lists are sorted longest tile first. Reversing every other wave evens out the workers' loads.
    if constexpr (Config::kForm == Form::list) worker_.index = worker_.count - 1 - worker_.index;
    return index;
  }

  // False past the last tile. For experts, `index` may never fall from one call to the next.
  DEVICE bool find(int index, Tile& tile) {
    if constexpr (Config::kForm == Form::experts) {
      if (!find_in_experts(index, tile)) return false;
    } else {
      if (!table_.locate(index, tile.group)) return false;
      const Group& group = table_[tile.group].group;
      const bool batched = Config::kForm == Form::dense && group.count > 1;
      Config::tiling().place_in_group(index, group, batched, tile);
    }
    const int k = table_[tile.group].group.k;
    const uint32_t k_blocks = tile.is_zero ? 0 : ceil_div(k, Config::kBlockK);
    tile.k_begin = 0;
    tile.k_end = k_blocks;
    if (split_.count > 1) {
      tile.k_begin = k_blocks * split_.index / split_.count;
      tile.k_end = k_blocks * (split_.index + 1) / split_.count;
    }
    return true;
  }

 private:
  // Each lane holds one expert of a window of 32, which only moves forward.
  DEVICE bool find_in_experts(int index, Tile& tile) {
    const Group& group = table_[0].group;
    uint32_t later_lanes;
    while (!(later_lanes = __ballot_sync(kAllLanes, index < lane_tile_end_))) {
      if (window_ + kWarpSize > group.count) return false;
      move_window(group);
    }
    const int owner = __ffs(later_lanes) - 1;
    const int expert = window_ + owner;
    tile.group = tile.batch = 0;
    tile.is_zero = expert >= group.count;
    tile.matrix = tile.is_zero ? 0 : expert;
    tiling_.place(index - __shfl_sync(kAllLanes, lane_tile_begin_, owner),
                  __shfl_sync(kAllLanes, lane_begin_, owner),
                  __shfl_sync(kAllLanes, lane_end_, owner), group.n, tile);
    return true;
  }

  // Ends are forced to rise and to stay within M. One expert past the last takes the rest.
  DEVICE void move_window(const Group& group) {
    const int lane = lane_index();
    const auto end_of = [&](int expert) {
      if (expert >= group.count) return group.m;
      return Config::kReadsOffsetsEarly ? __ldcg(group.offsets + expert) : group.offsets[expert];
    };
    window_ += kWarpSize;
    const int wanted = window_ == 0 ? end_of(lane) : upcoming_end_;
    upcoming_end_ = end_of(window_ + kWarpSize + lane);

    const int tokens_before = __shfl_sync(kAllLanes, lane_end_, kWarpSize - 1);
    const int tiles_before = __shfl_sync(kAllLanes, lane_tile_end_, kWarpSize - 1);
    lane_end_ = min(max(wanted, tokens_before), group.m);
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      lane_end_ = max(lane_end_, __shfl_up_sync(kAllLanes, lane_end_, distance));
    }
    lane_begin_ = __shfl_up_sync(kAllLanes, lane_end_, 1);
    if (lane == 0) lane_begin_ = tokens_before;

    const int span = lane_begin_ < lane_end_ ? lane_end_ - tiling_.aligned(lane_begin_) : 0;
    const uint32_t columns = tiling_.column_tiles(group.n);
    constexpr Tiling kFull = Config::tiling();
    int tiles = ceil_div(span, kFull.block_m) * columns;
    if constexpr (kFull.lowest_m < kFull.block_m) {
      // Workers that split K are not persistent, so their number says nothing of the waves.
      if (group.count < kWarpSize && split_.count == 1) tiles = lower_tiles(span, columns, tiles);
    }
    lane_tile_end_ = tiles_before + running_sum_in_warp(tiles);
    lane_tile_begin_ = lane_tile_end_ - tiles;
  }

  // Picks the smallest block_m that adds no wave, which puts the last wave's idle workers to
  // use. One window must hold all experts. Returns this lane's new number of tiles.
  DEVICE uint32_t lower_tiles(uint32_t span, uint32_t columns, uint32_t tiles) {
    constexpr Tiling kFull = Config::tiling();
    const uint32_t places = round_up(__reduce_add_sync(kAllLanes, tiles), worker_.count);
#pragma unroll
    for (uint32_t m = kFull.block_m - kFull.m_step; m >= kFull.lowest_m; m -= kFull.m_step) {
      const uint32_t lower = ceil_div(span, m) * columns;
      if (__reduce_add_sync(kAllLanes, lower) <= places) {
        tiling_.block_m = m;
        tiles = lower;
      }
    }
    return tiles;
  }

  const Table& table_;
  Share worker_;
  const Share split_;
  int wave_start_ = 0;

  Tiling tiling_ = Config::tiling();
  int window_ = -kWarpSize;
  int upcoming_end_ = 0;
  int lane_begin_ = 0, lane_end_ = 0;
  int lane_tile_begin_ = 0, lane_tile_end_ = 0;
};
