// What the kernels share whose CTAs each take one tile, and load it without TMA.
#pragma once

#include "common/options.cuh"
#include "common/scheduler.cuh"
#include "common/weight_caching.cuh"
#include "ptx/control.cuh"
#include "ptx/global.cuh"

// `single_tile_table` in ptx_kernels/groups.py builds these.
struct SingleTileRecord {
  Group group;
  WeightCaching caching;
  int a_matrix_rows;  // Rows of `a.data` from one matrix to the next.
  int work_end;
};

// Offsets, or a table in global memory, may be read only after griddepcontrol.wait.
template <typename Config>
constexpr bool kPlacedEarly = Config::kForm != Form::experts && !Config::Table::kInGlobalMemory;

// With kPlacedEarly, the caller must wait for the launch before. False if there is no tile.
template <typename Config>
DEVICE bool find_single_tile(const typename Config::Table& table, Share worker, Tile& tile) {
  table[0].caching.template prefetch<Config>(table[0].group);
  if constexpr (Config::kForm == Form::experts) {
    const Group& group = table[0].group;
    if (threadIdx.x * 8 < group.count) GlobalAddress(group.offsets + threadIdx.x * 8).prefetch();
  }
  if constexpr (!kPlacedEarly<Config>) pdl_wait_and_trigger();
  return TileScheduler<Config>(table, worker).next(tile);
}
