// Stream-K for the tiles that do not fill a wave. Their blocks of K are laid end to end and shared
// out evenly. Each worker leaves its partial sums in global memory, and reduce.cu adds them up in
// a later launch, so no CTA ever waits for another.
#pragma once

#include "common/options.cuh"
#include "common/scheduler.cuh"

struct StreamK {
  // [slot][warp][panel][lane]. A worker's part of a tile has the slot `worker + tile`.
  float4* partials;
  int first_tile, tiles;
  int k_blocks;  // Of one tile.
  int workers;   // 0 if no tile is streamed.

  // Where a worker's share starts, in blocks of K from the start of the first streamed tile.
  DEVICE uint32_t start_of(uint32_t worker) const {
    return min(worker, workers) * tiles * k_blocks / workers;
  }

  DEVICE uint32_t worker_at(uint32_t position) const {
    return ((position + 1) * workers - 1) / (tiles * k_blocks);
  }
};
