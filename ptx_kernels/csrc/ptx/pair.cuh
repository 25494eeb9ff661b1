// Copies and arrivals whose barrier may lie in the other CTA of a pair.
#pragma once

#include "ptx/tma.cuh"

DEVICE void fence_acq_rel_cluster() { asm volatile("fence.acq_rel.cluster;" ::: "memory"); }

// Both arrivals are relaxed, since a release would wait for all of the thread's earlier stores.
DEVICE void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::"r"(barrier)
               : "memory");
}

DEVICE void mbarrier_arrive_expect_tx_cluster(uint32_t barrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
      "r"(bytes)
      : "memory");
}

template <int kCtaGroup>
DEVICE void tma_load_3d(uint32_t destination, const TensorMap& map, const int (&corner)[3],
                        uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".cta_group::%7.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(barrier), "l"(policy),
      "n"(kCtaGroup)
      : "memory");
}

template <int kCtaGroup>
DEVICE void tma_load_4d(uint32_t destination, const TensorMap& map, const int (&corner)[4],
                        uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".cta_group::%8.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(barrier),
      "l"(policy), "n"(kCtaGroup)
      : "memory");
}
