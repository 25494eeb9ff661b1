// What a GEMM asks of L2 for its weights.
#pragma once

#include "common/group.cuh"
#include "common/options.cuh"
#include "ptx/global.cuh"

// ptx_kernels/weight_caching.py builds this.
struct WeightCaching {
  uint32_t ctas;           // Only the first so many prefetch.
  uint32_t stride, bytes;  // Of their stretches in each matrix of codes.
  uint32_t evicts_first;

  // A CTA needs about a microsecond to find its tile and to wait for the launch before, while DRAM
  // idles. So its first act is to ask for a stretch of the weights that needs no search. The
  // stretch need not lie in its own tile, since all that counts is that some CTA will find it in
  // L2.
  template <typename Config>
  DEVICE void prefetch(const Group& group) const {
    if constexpr (kApplies<Config>) {
      if (threadIdx.x != 0 || blockIdx.x >= ctas) return;
#pragma unroll
      for (int which = 0; which < Config::kMatrices; ++which) {
        GlobalAddress(group.weights(which).data + uint64_t{stride} * blockIdx.x).prefetch(bytes);
      }
    }
  }

  template <typename Config>
  DEVICE uint64_t policy() const {
    return createpolicy(kApplies<Config> && evicts_first);
  }

 private:
  template <typename Config>
  static constexpr bool kApplies = Config::kForm != Form::list && TARGET_ARCH == 900;
};
