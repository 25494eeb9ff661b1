// The tensor memory accelerator. Loads report their bytes to a barrier, and stores form groups.
#pragma once

#include "common/base.cuh"

struct alignas(64) TensorMap {
  uint8_t opaque[128];
};

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Needed before the first use of a map that lies in global memory.
DEVICE void fence_proxy_tensormap_acquire(const TensorMap& map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(&map) : "memory");
}

// Orders this thread's smem loads and stores before later accesses by TMA or the tensor cores.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Nothing is clipped. Both addresses and the size are multiples of 16.
DEVICE void cp_async_bulk(uint32_t destination, const void* source, uint32_t bytes,
                          uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// What lies outside the tensor reads as zero, and still counts at the barrier.
DEVICE void tma_load_3d(uint32_t destination, const TensorMap& map, int x, int y, int z,
                        uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(destination),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
      : "memory");
}

DEVICE void tma_load_3d(uint32_t destination, const TensorMap& map, int x, int y, int z,
                        uint32_t barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier), "l"(policy)
      : "memory");
}

// Brings a box into L2. Like any prefetch, it may run before griddepcontrol.wait.
DEVICE void tma_prefetch_3d(const TensorMap& map, const int (&corner)[3]) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]));
}

DEVICE void tma_prefetch_4d(const TensorMap& map, const int (&corner)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]));
}

// What lies outside the tensor is not written. Each store is a bulk group of its own.
DEVICE void tma_store_3d(const TensorMap& map, int x, int y, int z, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(source)
      : "memory");
}

// Returns when this thread's stores have read their sources, which may then be overwritten.
DEVICE void tma_store_wait_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Where TMA puts a 16-byte chunk of a row, in a tile whose rows are as wide as its swizzle.
template <int kRowBytes>
DEVICE uint32_t swizzled_offset(uint32_t row, uint32_t chunk) {
  return row * kRowBytes + (chunk ^ row * kRowBytes / 128 % (kRowBytes / 16)) * 16;
}
