// From a warp's sums to global memory, 8 tokens at a time, by way of the cluster if K is split.
#pragma once

#include "sm90/main_loop.cuh"

// One panel's sums: [slab][half * 2 + token parity].
using PanelSums = float[kSlabs][4];

// Loaded before the main loop, which hides the wait.
struct EpilogueInputs {
  TileScales<kAFormat, kActivation> scales;
  float bias[kWarpBlocks] = {};

  DEVICE EpilogueInputs(const Group& group, const Tile& tile, int warp) : scales(group, tile) {
    if constexpr (!kDual && kForm == Form::dense) {
      const int column = tile.first_column + warp * kWarpColumns + lane_index() / 4;
#pragma unroll
      for (int block = 0; block < kWarpBlocks; ++block) {
        bias[block] = load_bias(group, tile, column + block * 8);
      }
    }
  }
};

class OutputWriter {
 public:
  DEVICE OutputWriter(const Group& group, const Tile& tile, const EpilogueInputs& inputs,
                      Shared shared)
      : inputs_(inputs) {
    // Read anew, so that nothing derived from it occupies a register during the main loop.
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    lane_ = thread % kWarpSize;
    staging_ = shared.staging(thread / kWarpSize);
    const int first_column = tile.first_column + thread / kWarpSize * kWarpColumns;
    out_ = output_address<kOutFormat>(group, tile, tile.first_token, first_column);
    n_ = group.n;
    columns_ = group.n - first_column;
    token_begin_ = tile.token_begin - tile.first_token;
    token_end_ = tile.token_end - tile.first_token;
  }

  DEVICE void write(int panel, const PanelSums& sums) const {
    float values[kWarpBlocks][2];
#pragma unroll
    for (int index = 0; index < kWarpBlocks * 2; ++index) {
      const int block = index / 2, parity = index % 2;
      if constexpr (kDual) {
        values[block][parity] =
            inputs_.scales.gated(sums[block][parity], sums[block][2 + parity], kSumGain);
      } else {
        values[block][parity] =
            inputs_.scales.plain(sums[index / 4][index % 4], inputs_.bias[block], kSumGain);
      }
    }
    if constexpr (kWideStores) {
      store_transposed(panel, values);
    } else {
#pragma unroll
      for (int index = 0; index < kWarpBlocks * 2; ++index) {
        const int token = lane_ % 4 * 2 + index % 2;
        const int column = index / 2 * 8 + lane_ / 4;
        if (owns(panel, token, column)) {
          store_output<kOutFormat>(address(panel, token, column), values[index / 2][index % 2]);
        }
      }
    }
  }

 private:
  // A lane holds one column of each block, so the warp transposes them for 16-byte stores.
  DEVICE void store_transposed(int panel, const float (&values)[kWarpBlocks][2]) const {
    const auto staged = [&](uint32_t token, uint32_t block) {
      return staging_ + (token * kWarpBlocks + (block ^ token * kWarpBlocks / 8)) * 16;
    };
    uint32_t pairs[kWarpBlocks];
#pragma unroll
    for (int block = 0; block < kWarpBlocks; ++block) {
      pairs[block] = round_to_pair<kOutFormat>(values[block][0], values[block][1]);
    }
    const uint32_t lane = lane_ % kWarpColumns;
    store_matrices_transposed(staged(lane % 8, lane / 8), pairs);
    __syncwarp();
    const uint32_t token = lane / kWarpBlocks, block = lane % kWarpBlocks;
    uint32_t words[4];
    load_shared(words, staged(token, block));
    __syncwarp();
    if (lane_ < kWarpColumns && owns(panel, token, block * 8)) {
      *reinterpret_cast<uint4*>(address(panel, token, block * 8)) =
          make_uint4(words[0], words[1], words[2], words[3]);
    }
  }

  DEVICE bool owns(int panel, int token, int column) const {
    const int row = panel * kPanelTokens + token;
    return (kForm != Form::experts || row >= token_begin_) && row < token_end_ && column < columns_;
  }

  DEVICE uint8_t* address(int panel, int token, int column) const {
    return out_ + (int64_t{token} * n_ + column) * kBytesOf<kOutFormat> +
           int64_t{panel} * n_ * (kPanelTokens * kBytesOf<kOutFormat>);
  }

  const EpilogueInputs& inputs_;
  uint32_t lane_, staging_;
  uint8_t* out_;  // The warp's first column of the tile's first token.
  int n_, columns_, token_begin_, token_end_;
};

DEVICE void write_whole_sums(const Sums& sums, const Work& work, const OutputWriter& writer) {
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (panel >= work.panels) break;
    PanelSums part;
#pragma unroll
    for (int index = 0; index < kSlabs * 4; ++index) {
      part[index / 4][index % 4] = sums[index / 4][panel * 4 + index % 4];
    }
    writer.write(panel, part);
  }
}

// Each warp's panels are dealt out among the blocks. A block sends its partial sums into the
// owner's ring, which is idle by now, and the owner adds them in rank order: always the same bits.
DEVICE void write_split_sums(const Sums& sums, const Work& work, const OutputWriter& writer,
                             uint32_t warp, Shared shared) {
  constexpr int kSlabBytes = kConsumerWarps * kWarpSize * 16, kSlotBytes = kSlabs * kSlabBytes;
  const uint32_t size = cluster_size(), rank = cluster_rank(), first_owner = warp % size;
  const uint32_t slots = shared.base + threadIdx.x * 16;

  cluster_sync_relaxed();
  uint32_t owner = first_owner, slot = rank;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    if (panel >= work.panels) break;
    const uint32_t remote = address_in_block(slots + slot * kSlotBytes, owner);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const float* part = sums[slab] + panel * 4;
      store_in_cluster(remote + slab * kSlabBytes, part[0], part[1], part[2], part[3]);
    }
    owner = owner + 1 == size ? 0 : owner + 1;
    if (owner == first_owner) slot += size;
  }
  cluster_sync();

  uint32_t local = slots;
  const uint32_t first_panel = rank - first_owner + (rank < first_owner ? size : 0);
#pragma unroll 1
  for (uint32_t panel = first_panel; panel < work.panels; panel += size) {
    PanelSums total = {};
#pragma unroll 2
    for (uint32_t sender = 0; sender < size; ++sender, local += kSlotBytes) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        uint32_t part[4];
        load_shared(part, local + slab * kSlabBytes);
#pragma unroll
        for (int index = 0; index < 4; ++index) total[slab][index] += __uint_as_float(part[index]);
      }
    }
    writer.write(panel, total);
  }
}
