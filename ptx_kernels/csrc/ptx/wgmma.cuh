// Hopper's warpgroup MMA: 64 rows from registers times a tile in smem.
#pragma once

#include "ptx/floats.cuh"
#include "register_lists.h"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving work on a register across a fence or a wait.
DEVICE void pin_register(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <typename Value, int kCount>
DEVICE void pin_registers(Value (&values)[kCount]) {
#pragma unroll
  for (Value& value : values) pin_register(value);
}

// The address field of a descriptor of a K-major smem tile. Offsets add to it in units of 16 bytes.
DEVICE uint32_t descriptor_start(uint32_t address) {
  constexpr uint32_t kUnusedLeadingOffset = 1 << 16;
  return address % (1 << 18) / 16 + kUnusedLeadingOffset;
}

// For a tile of 128-byte swizzled rows. Add an MMA's offset to the result and not to `start`, or
// ptxas takes three instructions for each MMA instead of one.
DEVICE uint64_t swizzled_tile_descriptor(uint32_t start) {
  constexpr uint32_t kSwizzle128 = 1 << 30, kBytesPer8Rows = 1024;
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};"
      : "=l"(descriptor)
      : "r"(start), "r"(kSwizzle128 | kBytesPer8Rows / 16));
  return descriptor;
}

// acc[0 .. kWidth / 2) += a * tile^T, over 32 bytes of K. A warp's lane 4g + t holds, for each run
// j of 8 tile rows, acc[4j + 2h + e] = row g + 8h of the warp's 16, times tile row 8j + 2t + e.
template <int kWidth>
struct Wgmma;

// clang-format off
#define WGMMA(width, count, shape_and_types, transposition)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width shape_and_types                    \
               " {" REGISTER_NAMES_##count "},"                                              \
               " {" OPERAND_AFTER_##count##_0 ", " OPERAND_AFTER_##count##_1 ", "            \
                    OPERAND_AFTER_##count##_2 ", " OPERAND_AFTER_##count##_3 "}, "           \
               OPERAND_AFTER_##count##_4 ", 1, 1, 1" transposition ";"                       \
               : REGISTER_OPERANDS_##count("+f", acc)                                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(tile))

#define DEFINE_WGMMA(width, count)                                                           \
  template <>                                                                                \
  struct Wgmma<width> {                                                                      \
    template <Format kFormat>                                                                \
    static DEVICE void run(float* acc, const uint32_t (&a)[4], uint64_t tile) {              \
      if constexpr (kFormat == Format::e4m3) WGMMA(width, count, "k32.f32.e4m3.e4m3", "");   \
      if constexpr (kFormat == Format::fp16) WGMMA(width, count, "k16.f32.f16.f16", ", 0");  \
      if constexpr (kFormat == Format::bf16) WGMMA(width, count, "k16.f32.bf16.bf16", ", 0");\
    }                                                                                        \
  };

DEFINE_WGMMA(16, 8) DEFINE_WGMMA(24, 12) DEFINE_WGMMA(32, 16) DEFINE_WGMMA(40, 20)
DEFINE_WGMMA(48, 24) DEFINE_WGMMA(56, 28) DEFINE_WGMMA(64, 32) DEFINE_WGMMA(80, 40)
DEFINE_WGMMA(96, 48) DEFINE_WGMMA(112, 56) DEFINE_WGMMA(128, 64) DEFINE_WGMMA(144, 72)
DEFINE_WGMMA(160, 80) DEFINE_WGMMA(176, 88) DEFINE_WGMMA(192, 96) DEFINE_WGMMA(208, 104)
DEFINE_WGMMA(224, 112) DEFINE_WGMMA(240, 120) DEFINE_WGMMA(256, 128)
// clang-format on

#undef DEFINE_WGMMA
#undef WGMMA
