// The warps that fill the stages by TMA.
#pragma once

#include "ptx/global.cuh"
#include "wgmma/converter.cuh"

namespace wgmma {

// The scale atoms that cover rows [begin, end) of one matrix.
template <typename Config, int kMostAtomRows>
class ScaleLoader {
 public:
  DEVICE ScaleLoader(const uint8_t* scales, int rows, int k, int matrix, uint32_t begin,
                     uint32_t end)
      : first_(atoms_of_row(scales, rows, k, matrix, begin)),
        atoms_across_(ceil_div(k, kAtomK)),
        atom_rows_(kMostAtomRows == 1 ? 1 : ceil_div(end, kAtomRows) - begin / kAtomRows) {}

  DEVICE uint32_t bytes(int k_block) const { return atom_rows_ * row_bytes(k_block); }

  DEVICE void load(uint32_t destination, int k_block, uint32_t barrier, uint64_t policy) const {
#pragma unroll
    for (int row = 0; row < kMostAtomRows; ++row) {
      if (row > 0 && row >= atom_rows_) break;
      const uint8_t* source =
          first_ + uint32_t(row * atoms_across_ + k_block * kAtoms) * kAtomBytes;
      cp_async_bulk(destination + row * kAtoms * kAtomBytes, source, row_bytes(k_block), barrier,
                    policy);
    }
  }

 private:
  static constexpr int kAtoms = Config::kBlockK / kAtomK;

  // The last stage may have only one atom, and a linear copy is not clipped.
  DEVICE uint32_t row_bytes(int k_block) const {
    const bool whole = Config::kWholeKBlocks || (k_block + 1) * kAtoms <= atoms_across_;
    return whole ? kAtoms * kAtomBytes : kAtomBytes;
  }

  const uint8_t* first_;
  int atoms_across_;
  int atom_rows_;
};

template <typename Config>
class WeightLoader {
 public:
  DEVICE WeightLoader(const typename Config::Record& record, const Tile& tile)
      : record_(record), tile_(tile), scales_{scales_of(0), scales_of(1)} {}

  // The consumers need the rows' scales as soon as they reach this tile, a few stages from now.
  // They are already waiting at a CTA's first tile, so a prefetch would only delay its copies.
  DEVICE void prefetch_row_scales() const {
    const Group& group = record_.group;
    const int which = lane_index() % Config::kMatrices;
    const int row = lane_index() * (Config::kBlockN - 1) / (kWarpSize - 1);
    const int column = min(tile_.first_column + row, group.n - 1);
    const float& fp8_scale = record_.fp8_scales.of_weight_row(group, which, tile_.matrix, column);
    GlobalAddress(&fp8_scale).prefetch_to_l1();
    GlobalAddress(&group.weights(which).global_scale_of(tile_.matrix, column)).prefetch_to_l1();
  }

  DEVICE void load(Smem<Config> smem, uint32_t index, int k_block, uint64_t policy) const {
    using Offsets = Stage<Config>;
    const uint32_t stage = smem.stage(index), full = smem.full(index);
    mbarrier_arrive_expect_tx(full, Config::kWeightRows * Offsets::kCodeRowBytes +
                                        Config::kMatrices * scales_[0].bytes(k_block));
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      tma_load_3d(stage + Offsets::b(which), record_.b_map(which), k_block * Offsets::kCodeRowBytes,
                  tile_.first_column, tile_.matrix, full, policy);
      scales_[which].load(stage + Offsets::sfb(which), k_block, full, policy);
    }
  }

 private:
  using Scales = ScaleLoader<Config, Config::kSfbAtomRows>;

  DEVICE Scales scales_of(int which) const {
    const Group& group = record_.group;
    // The second of two overlapping tiles may lie past N.
    const int first = Config::kOverlaps ? min(tile_.first_column, group.n - 1) : tile_.first_column;
    return Scales(group.weights(which).scales, group.n, group.k, tile_.matrix, first,
                  min(tile_.first_column + Config::kBlockN, group.n));
  }

  const typename Config::Record& record_;
  const Tile& tile_;
  const Scales scales_[2];
};

// Past the tile's last token a stage holds other rows, or stale ones. A token reaches only its own
// column of sums, and those columns are not stored.
template <typename Config>
class TokenLoader {
 public:
  DEVICE TokenLoader(const typename Config::Record& record, const Tile& tile)
      : record_(record),
        tile_(tile),
        rows_(tile.token_end - tile.first_token),
        box_rows_(record.a_box_rows),
        scales_(record.group.a.scales, record.group.m, record.group.k, tile.batch, tile.first_token,
                tile.token_end) {}

  DEVICE void load(Smem<Config> smem, uint32_t index, int k_block) const {
    using Offsets = Stage<Config>;
    constexpr bool kPacked = Config::kPackedTokens;
    constexpr int kRowBytes = kPacked ? Offsets::kCodeRowBytes : kTokenRowBytes;
    constexpr int kTiles = kPacked ? 1 : Offsets::kATiles;
    const uint32_t stage = smem.stage(index);
    const uint32_t tokens = stage + (kPacked ? Offsets::kPackedA : Offsets::kA);
    const uint32_t barrier = Config::kFused ? smem.landed(index) : smem.full(index);
    int row = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        tma_load_3d(tokens + tile * Offsets::kATileBytes + row * kRowBytes, record_.a_map(),
                    (k_block * kTiles + tile) * kRowBytes, tile_.first_token + row, tile_.batch,
                    barrier);
      }
    } while ((row += box_rows_) < rows_);
    if constexpr (kPacked) {
      scales_.load(stage + Offsets::kSfa, k_block, barrier, createpolicy_evict_unchanged());
    }
    mbarrier_arrive_expect_tx(barrier,
                              row * kTiles * kRowBytes + (kPacked ? scales_.bytes(k_block) : 0));
  }

 private:
  const typename Config::Record& record_;
  const Tile& tile_;
  const int rows_, box_rows_;
  const ScaleLoader<Config, Stage<Config>::kSfaAtomRows> scales_;
};

// `warps` producers take the stages in turn, and this one starts at stage `turn`. A wgmma waits for
// the slowest of its four warps, so a producer that worked alone would hold all consumers back by
// the instructions that it takes from its own warp scheduler.
template <typename Config, bool kLoadsWeights, bool kLoadsTokens>
DEVICE void run_producer_warp(const typename Config::Params& params, Smem<Config> smem,
                              uint32_t turn, uint32_t warps) {
  // A tile of 64 weight rows uses four stages up before a load lands, so it converts a turn late.
  constexpr bool kConvertsLate = Config::kKWarpgroups > 1;
  LoadedStage<Config> unconverted = {};
  auto scheduler = scheduler_of<Config>(params);
  const uint64_t policy = params.caching.template policy<Config>();
  PipelineState pipeline{turn};
  bool is_first = true;
  for (Work work; scheduler.next(work); is_first = false) {
    const auto& record = params.table[work.group];
    if constexpr (Config::Table::kInGlobalMemory) {
      for (const TensorMap& map : record.maps) fence_proxy_tensormap_acquire(map);
    }
    const WeightLoader<Config> weights(record, work);
    const TokenLoader<Config> tokens(record, work);
    if (is_first) smem.wait_for_set_up();
    if constexpr (Config::kTilesKnownEarly) griddepcontrol_wait();
    if (Config::kFp8 && kLoadsWeights && turn == 0 && !is_first) weights.prefetch_row_scales();
    int k_block = work.k_begin + turn;
#pragma unroll 1
    for (; k_block < work.k_end; k_block += warps) {
      mbarrier_wait(smem.empty(pipeline.stage), pipeline.phase ^ 1);
      if (elect_one_sync()) {
        if constexpr (kLoadsTokens) tokens.load(smem, pipeline.stage, k_block);
        if constexpr (kLoadsWeights) weights.load(smem, pipeline.stage, k_block, policy);
      }
      __syncwarp();
      if constexpr (Config::kFused) {
        const LoadedStage<Config> loaded{pipeline, uint32_t(work.first_token), work.panels,
                                         record.group.k - k_block * Config::kBlockK};
        if (!kConvertsLate) unconverted = loaded;
        if (unconverted.panels > 0) unconverted.convert(smem);
        unconverted = loaded;
      }
      pipeline.advance(params.stages, warps);
    }
    turn = k_block - work.k_end;
  }
  if (is_first) smem.wait_for_set_up();
  if (Config::kFused && kConvertsLate && unconverted.panels > 0) unconverted.convert(smem);
}

// Brings the start of a tile's weights into L2, while the launch before is still running and the
// tensor maps are on their way. The consumers do it, since they have nothing else to do yet.
template <typename Config>
DEVICE void prefetch_weights(const Group& group, const Tile& tile) {
  constexpr int kLineBytes = 128, kLineK = 2 * kLineBytes;
  constexpr int kSfLines = kLineK / kAtomK * kAtomBytes / kLineBytes;
  const uint32_t thread = fresh_thread_index();
  const int first_k = tile.k_begin * Config::kBlockK;
  if (first_k >= group.k) return;
  if (thread < Config::kWeightRows) {
    const int which = thread / Config::kBlockN;
    const int row = min(tile.first_column + thread % Config::kBlockN, group.n - 1);
    const int64_t first = (int64_t{tile.matrix} * group.n + row) * group.k + first_k;
    GlobalAddress(group.weights(which).data + first / 2).prefetch();
  } else if (const int index = thread - Config::kWeightRows; index < kSfLines * Config::kMatrices) {
    const int byte = first_k / kAtomK * kAtomBytes + index / Config::kMatrices * kLineBytes;
    const uint8_t* atoms = atoms_of_row(group.weights(index % Config::kMatrices).scales, group.n,
                                        group.k, tile.matrix, min(tile.first_column, group.n - 1));
    if (byte < ceil_div(group.k, kAtomK) * kAtomBytes) GlobalAddress(atoms + byte).prefetch();
  }
}

}  // namespace wgmma
