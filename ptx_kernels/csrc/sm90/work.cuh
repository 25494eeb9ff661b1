// One block's share of the problem. The blocks of a cluster share each tile and split its K.
#pragma once

#include "ptx/cluster.cuh"
#include "sm90/config.cuh"

struct Work {
  Tile tile;
  int step_begin, step_end;  // In stages of K.
  uint32_t panels;
};

// Every warp walks its own copy, so the roles agree without talking.
class WorkQueue {
 public:
  DEVICE explicit WorkQueue(const Table& table)
      : table_(table), schedule_(table, cluster_index(), cluster_count()) {}

  DEVICE bool next(Work& work) {
    if (!uniform(schedule_.next(work.tile))) return false;
    work.panels = uniform(ceil_div(work.tile.token_end - work.tile.first_token, kPanelTokens));
    const int k = table_[work.tile.group].group.k;
    const uint32_t steps = uniform(work.tile.is_zero ? 0 : ceil_div(k, kStageDepth));
    work.step_begin = 0;
    work.step_end = steps;
    if (cluster_size() > 1) {
      work.step_begin = steps * cluster_rank() / cluster_size();
      work.step_end = steps * (cluster_rank() + 1) / cluster_size();
    }
    return true;
  }

 private:
  // Loops on values that ptxas knows to be uniform keep their state in uniform registers.
  static DEVICE uint32_t uniform(uint32_t value) {
    return kForm == Form::dense ? value : __shfl_sync(kAllLanes, value, 0);
  }

  const Table& table_;
  TileSchedule schedule_;
};
