// Which tiles a CTA computes. The CTAs of a cluster split the K of each tile, or overlap.
#pragma once

#include "ptx/cluster.cuh"
#include "stream_k/scheduler.cuh"
#include "wgmma/config.cuh"

namespace wgmma {

template <typename Config>
DEVICE auto tiles_of(const typename Config::Params& params) {
  const Share worker{clusterid(), nclusterid()}, split{cluster_ctarank(), cluster_nctarank()};
  if constexpr (Config::kForm == Form::dense) {
    return DenseTiles<Config>(params, worker, split);
  } else {
    return TileScheduler<Config>(params.table, worker, split);
  }
}

template <typename Config>
DEVICE auto scheduler_of(const typename Config::Params& params) {
  using Tiles = decltype(tiles_of<Config>(params));
  return StreamKScheduler<Config, Tiles>(params.stream_k, tiles_of<Config>(params));
}

}  // namespace wgmma
