// The warp-level MMA: 16 rows by 8 columns, with both operands in registers. One MMA covers 16
// values of K in 16 bits, 32 in FP8 and 64 in NVFP4.
#pragma once

#include "ptx/floats.cuh"

// `a` and `acc` are laid out as a warp's part of a wgmma of width 8.
template <Format kFormat>
DEVICE void mma_sync(float* acc, const uint32_t (&a)[4], const uint32_t* b) {
  // clang-format off
#define MMA(type)                                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32"                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kFormat == Format::fp16) MMA("f16");
  else MMA("bf16");
#undef MMA
  // clang-format on
}

// The same over 32 values of e4m3. A register holds four adjacent values of K.
DEVICE void mma_sync_e4m3(float* acc, const uint32_t (&a)[4], const uint32_t* b) {
  // clang-format off
#define MMA(kind, scale_type, scales)                                                     \
  asm("mma.sync.aligned.m16n8k32.row.col" kind ".f32.e4m3.e4m3.f32" scale_type            \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}" scales ";"        \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(kUnitScales))
  constexpr uint32_t kUnitScales = 0x7F7F7F7F;
#if TARGET_ARCH >= 1200
  // GeForce runs fp32 sums at half rate, except in the block-scaled form. Its scales here are 1.
  MMA(".kind::mxf8f6f4.block_scale.scale_vec::1X", ".ue8m0", ", %10, {0, 0}, %10, {0, 0}");
#else
  MMA("", "", "");
#endif
#undef MMA
  // clang-format on
}

// Over 64 values of NVFP4, on sm_120 and sm_121. Lane 4g gives the four scales of A's row g and of
// B's column g, and lane 4g + 1 those of A's row g + 8.
DEVICE void mma_sync_nvfp4(float* acc, const uint32_t (&a)[4], uint32_t a_scales,
                           const uint32_t (&b)[2], uint32_t b_scales) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
      ".f32.e2m1.e2m1.f32.ue4m3 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3},"
      " %10, {0, 0}, %11, {0, 0};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales),
        "r"(b_scales));
}

// Transposes an 8x8 matrix of 16-bit values. Lane 4r + c holds row r, columns 2c and 2c + 1.
DEVICE uint32_t movmatrix_trans(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
