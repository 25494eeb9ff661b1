// Which tiles a CTA computes. The CTAs of a cluster share each tile, and split its K.
#pragma once

#include "ptx/cluster.cuh"
#include "stream_k/scheduler.cuh"
#include "wgmma/config.cuh"

namespace wgmma {

template <typename Config>
struct WorkScheduler : StreamKScheduler<Config> {
  DEVICE explicit WorkScheduler(const typename Config::Params& params)
      : StreamKScheduler<Config>(params, {clusterid(), nclusterid()},
                                 {cluster_ctarank(), cluster_nctarank()}) {}
};

}  // namespace wgmma
