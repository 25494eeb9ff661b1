// Accesses to global memory, which keep their place after a wait, and L2's policies and prefetches.
#pragma once

#include "common/base.cuh"

// L2 policies, by how soon a line should make room for others. `evict_unchanged` is the one that
// acts as no policy does. With `evict_normal`, a GEMM for few tokens takes an H200 a sixth longer.
#define CREATEPOLICY(priority)                                                    \
  DEVICE uint64_t createpolicy_##priority() {                                     \
    uint64_t policy;                                                              \
    asm("createpolicy.fractional.L2::" #priority ".b64 %0, 1.0;" : "=l"(policy)); \
    return policy;                                                                \
  }
CREATEPOLICY(evict_first)
CREATEPOLICY(evict_unchanged)
CREATEPOLICY(evict_last)
#undef CREATEPOLICY

DEVICE uint64_t createpolicy(bool evicts_first) {
  return evicts_first ? createpolicy_evict_first() : createpolicy_evict_unchanged();
}

// An address that is computed once. Given a plain pointer, the compiler would sink the arithmetic
// to each use, which moves it from before griddepcontrol.wait to after it.
class GlobalAddress {
 public:
  GlobalAddress() = default;

  DEVICE GlobalAddress(const void* pointer) : bits_(__cvta_generic_to_global(pointer)) {
    asm volatile("" : "+l"(bits_));
  }

  DEVICE uint64_t bits() const { return bits_; }

  DEVICE GlobalAddress operator+(uint64_t bytes) const {
    GlobalAddress moved;
    moved.bits_ = bits_ + bytes;
    return moved;
  }

  // One instruction at each use. The compiler would rather hold the 64-bit product in registers.
  DEVICE GlobalAddress plus_product(uint32_t bytes, uint32_t count) const {
    GlobalAddress moved;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(moved.bits_) : "r"(bytes), "r"(count), "l"(bits_));
    return moved;
  }

  DEVICE void operator+=(uint32_t bytes) {
    bits_ += bytes;
    asm volatile("" : "+l"(bits_));
  }

  // For bytes that are read once. On Hopper this takes as long as with an evict-first policy.
  DEVICE void stream(uint32_t (&words)[4]) const {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(bits_)
                 : "memory");
  }

  // These bypass L1, whose lines may be stale until griddepcontrol.wait.
  DEVICE void load_from_l2(uint32_t (&words)[4], uint64_t policy) const {
    asm volatile("ld.global.cg.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(bits_), "l"(policy)
                 : "memory");
  }

  DEVICE void load_from_l2(uint32_t (&words)[2], uint64_t policy) const {
    asm volatile("ld.global.cg.L2::cache_hint.L2::256B.v2.u32 {%0, %1}, [%2], %3;"
                 : "=r"(words[0]), "=r"(words[1])
                 : "l"(bits_), "l"(policy)
                 : "memory");
  }

  DEVICE void load(uint32_t (&words)[4]) const {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(bits_)
                 : "memory");
  }

  // For the last read of these bytes, so that they push nothing useful out of L2.
  DEVICE void load_last(uint32_t (&words)[4]) const {
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(bits_), "l"(createpolicy_evict_first())
                 : "memory");
  }

  DEVICE uint32_t load_u32() const {
    uint32_t value;
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(value) : "l"(bits_) : "memory");
    return value;
  }

  DEVICE uint32_t load_u16() const {
    uint32_t value;
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(value) : "l"(bits_) : "memory");
    return value;
  }

  DEVICE uint32_t load_u8() const {
    uint32_t value;
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(value) : "l"(bits_) : "memory");
    return value;
  }

  DEVICE void store(uint2 words) const {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(bits_), "r"(words.x), "r"(words.y)
                 : "memory");
  }

  DEVICE void store(uint4 words) const {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(bits_), "r"(words.x),
                 "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  }

  // Predicated, since the compiler would make a branch around each store and its address.
  DEVICE void store_if(bool condition, uint32_t word) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %2, 0;\n@p st.global.u32 [%0], %1;\n}" ::"l"(bits_),
        "r"(word), "r"(uint32_t{condition})
        : "memory");
  }

  DEVICE void store_if(bool condition, uint2 words) const {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\n@p st.global.v2.u32 [%0], {%1, %2};\n}" ::"l"(
            bits_),
        "r"(words.x), "r"(words.y), "r"(uint32_t{condition})
        : "memory");
  }

  // A prefetch yields no value, and L2 sees every write. So it may run before the launch that
  // writes these bytes has finished.
  DEVICE void prefetch() const { asm volatile("prefetch.global.L2 [%0];" ::"l"(bits_)); }

  DEVICE void prefetch_to_l1() const { asm volatile("prefetch.global.L1 [%0];" ::"l"(bits_)); }

  // The address and the size are multiples of 16. Before sm_90 this does nothing.
  DEVICE void prefetch(uint32_t bytes) const {
#if TARGET_ARCH >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(bits_), "r"(bytes));
#endif
  }

 private:
  uint64_t bits_;
};
