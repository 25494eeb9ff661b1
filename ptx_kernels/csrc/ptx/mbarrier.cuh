// Barriers in shared memory, named by their addresses.
#pragma once

#include "common/base.cuh"

constexpr int kBarrierBytes = 8;

DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Initializes adjacent barriers, with the fence.
template <int kCount>
DEVICE void mbarrier_init_array(uint32_t first, uint32_t arrivals) {
#pragma unroll
  for (int at = 0; at < kCount; ++at) mbarrier_init(first + at * kBarrierBytes, arrivals);
  fence_mbarrier_init();
}

DEVICE void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// One lane arrives for a converged warp. racecheck cannot follow that, so its runs set this to 32.
constexpr int kWarpArrivals = 1;

DEVICE void mbarrier_arrive_as_warp(uint32_t barrier, uint32_t lane = lane_index()) {
  if (lane < kWarpArrivals) mbarrier_arrive(barrier);
}

DEVICE void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a fresh barrier, parity 1 passes at once.
DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "RETRY:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The same, where other CTAs of the cluster have written what the barrier guards.
DEVICE void mbarrier_wait_cluster(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "RETRY:\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
