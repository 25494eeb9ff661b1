// cp.async: each thread copies up to 16 bytes from global memory to smem, through the generic
// proxy.
#pragma once

#include "ptx/global.cuh"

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

// With `zeros`, nothing is read, so the source may lie anywhere.
template <int kBytes>
DEVICE void cp_async_or_zeros(uint32_t destination, GlobalAddress source, bool zeros) {
  // clang-format off
#define CP_ASYNC(caching)                                                        \
  asm volatile("{\n.reg .pred zeros;\nsetp.ne.u32 zeros, %2, 0;\n"               \
               "cp.async." caching " [%0], [%1], %3, zeros;\n}"                  \
               :: "r"(destination), "l"(source.bits()), "r"(uint32_t{zeros}), "n"(kBytes) \
               : "memory")
  if constexpr (kBytes == 16) CP_ASYNC("cg.shared.global.L2::256B");
  else CP_ASYNC("ca.shared.global");
#undef CP_ASYNC
  // clang-format on
}

// The same for 16 bytes at an offset from `base`.
DEVICE void cp_async_or_zeros(uint32_t destination, const void* base, uint32_t offset, bool zeros) {
  asm volatile(
      "{\n.reg .pred zeros;\n.reg .u64 source;\nsetp.ne.u32 zeros, %3, 0;\n"
      "cvt.u64.u32 source, %2;\nadd.u64 source, source, %1;\n"
      "cp.async.cg.shared.global.L2::256B [%0], [source], 16, zeros;\n}" ::"r"(destination),
      "l"(__cvta_generic_to_global(base)), "r"(offset), "r"(uint32_t{zeros})
      : "memory");
}

// The same with a policy for L2. Only lanes with `condition` copy. It is a predicate, since the
// compiler would make a branch around the copy and its address.
//
// `destination` must be an `opaque` value plus a constant. If ptxas before 13.4 can put a part of
// it into a uniform register, it emits an illegal instruction.
DEVICE void cp_async_or_zeros(uint32_t destination, const void* base, uint32_t offset, bool zeros,
                              uint64_t policy, bool condition = true) {
  asm volatile(
      "{\n.reg .pred p, zeros;\n.reg .u64 source;\n"
      "setp.ne.u32 p, %3, 0;\nsetp.ne.u32 zeros, %4, 0;\n"
      "cvt.u64.u32 source, %2;\nadd.u64 source, source, %1;\n"
      "@p cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [source], 16, zeros, %5;\n}" ::
          "r"(destination),
      "l"(__cvta_generic_to_global(base)), "r"(offset), "r"(uint32_t{condition}),
      "r"(uint32_t{zeros}), "l"(policy)
      : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when all but the latest kPending groups of this thread's copies have landed.
template <int kPending>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

DEVICE void cp_async_wait_all() {
  cp_async_commit();
  cp_async_wait<0>();
}
