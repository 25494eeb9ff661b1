// What the two jobs of prepass.cu share.
#pragma once

#include "common/vector.cuh"
#include "dequantize/fp8.cuh"
#include "ptx/control.cuh"

// ptx_kernels/prepass.py sets the macros.
constexpr Format kAFormat = Format::A_FORMAT;
constexpr bool kPermuted = PERMUTED, kFp8 = FP8;
// Whether to evict the tokens from L2 once they are read. Those of experts seldom have another
// reader, unlike those that q, k and v share.
constexpr bool kReadsLast = READS_LAST;

constexpr Format kHalfFormat = kMmaFormatOf<kAFormat>;
constexpr int kLaneWords = 4, kSpanWords = kLaneWords * kWarpSize;
constexpr int kMostWarps = 32;

struct Record {
  Group group;
  uint8_t* tokens;
  Fp8Scales fp8_scales;
  int a_matrix_rows;  // Rows of `a.data` from one matrix to the next.
  int rows;           // Of `tokens`, over all matrices.
  int spans;          // Per row.
  int weight_ctas;    // The group's first CTAs, which read the weights' block scales.
  int combs;          // Over all weight matrices.
  int work_end;
};

using Params = GroupTable<Record, TABLE_CAPACITY>;
// A table in global memory may be read only after griddepcontrol.wait.
constexpr bool kWaitsFirst = Params::kInGlobalMemory;

// A warp takes a span: 1,024 values of one token, or the scales that cover as much K of one comb.
struct Span {
  uint32_t row, index;

  DEVICE Span(const Record& record, uint32_t cta) {
    const uint32_t warp = cta * (blockDim.x / kWarpSize) + warp_index();
    row = warp / record.spans;
    index = warp % record.spans;
  }
};

// The bits of 16-bit magnitudes order as integers do, and NaN is the largest.
DEVICE uint32_t larger_magnitude(uint32_t pair) { return max(pair >> 16 & 0x7FFF, pair & 0x7FFF); }
