// cp.async: each thread copies 16 bytes from global memory to smem, through the generic proxy.
#pragma once

#include "common/base.cuh"

// The sum is made here, so that the compiler keeps no 64-bit address for each copy of a loop.
template <int kDisplacement>
DEVICE void cp_async(uint32_t destination, const void* base, uint32_t offset) {
  asm volatile(
      "{\n.reg .u64 source;\n"
      "cvt.u64.u32 source, %2;\n"
      "add.u64 source, source, %1;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [source + %3], 16;\n}" ::"r"(destination),
      "l"(__cvta_generic_to_global(base)), "r"(offset), "n"(kDisplacement)
      : "memory");
}

// This thread arrives once all its copies so far have landed. It does not wait for that.
DEVICE void cp_async_mbarrier_arrive(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void cp_async_wait_all() {
  asm volatile("cp.async.commit_group;\ncp.async.wait_group 0;" ::: "memory");
}
