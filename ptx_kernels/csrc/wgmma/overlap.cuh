// Two CTAs whose tiles overlap by one warpgroup's rows, and which split the K of only those.
//
//   first CTA    | 0 | 1 | 2 | 3 |               Each does the work of three and a half warpgroups,
//   second CTA               | 0 | 1 | 2 | 3 |   so 28,672 rows fill 128 SMs and not just 112.
//
// Unlike a split of the whole tile, that leaves few sums to exchange.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/control.cuh"
#include "stream_k/scheduler.cuh"

namespace wgmma {

template <typename Config>
DEVICE bool is_in_overlap(uint32_t warp) {
  return warp / kWarpgroupWarps == (cluster_ctarank() == 0 ? Config::kRowWarpgroups - 1 : 0);
}

// The blocks of the CTA's work that this consumer warp multiplies.
template <typename Config>
DEVICE Work share_of_k(Work work, uint32_t warp) {
  if (Config::kOverlaps && is_in_overlap<Config>(warp)) {
    const int middle = work.k_end / 2;
    work.k_begin = cluster_ctarank() == 0 ? 0 : middle;
    work.k_end = cluster_ctarank() == 0 ? middle : work.k_end;
  }
  return work;
}

}  // namespace wgmma
