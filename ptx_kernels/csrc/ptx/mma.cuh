// The warp-level MMA: 16 rows by 8 columns, 16 of K, with both operands in registers.
#pragma once

#include "ptx/floats.cuh"

// `a` and `sums` are laid out as a warp's part of a wgmma of width 8.
template <Format kFormat>
DEVICE void mma_sync(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
  // clang-format off
#define MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kFormat == Format::fp16) MMA("f16");
  else MMA("bf16");
#undef MMA
  // clang-format on
}
