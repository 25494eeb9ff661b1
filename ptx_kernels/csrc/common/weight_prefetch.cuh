// Keeps DRAM busy while a GEMM starts.
//
// A CTA needs about a microsecond to find its tile and to wait for the launch before. So its first
// act is to ask L2 for a stretch of the weights that needs no search. The stretch need not lie in
// its own tile, since all that counts is that some CTA will not have to read it from DRAM.
#pragma once

#include "common/group.cuh"
#include "common/options.cuh"
#include "ptx/global.cuh"

// ptx_kernels/weight_prefetch.py builds this.
struct WeightPrefetch {
  uint32_t ctas;           // Only the first so many take part.
  uint32_t stride, bytes;  // Of the stretches in each matrix of codes.

  template <typename Config>
  DEVICE void issue(const Group& group) const {
    if constexpr (Config::kForm != Form::list && TARGET_ARCH == 900) {
      if (threadIdx.x != 0 || blockIdx.x >= ctas) return;
#pragma unroll
      for (int which = 0; which < Config::kMatrices; ++which) {
        GlobalAddress(group.weights(which).data + uint64_t{stride} * blockIdx.x).prefetch(bytes);
      }
    }
  }
};
