// Converts a GEMM's tokens before it runs. For FP8, further CTAs scan the weights' scales.
#include "prepass/tokens.cuh"
#include "prepass/weight_scales.cuh"

// The other architectures hold only 48 warps on an SM, and so only one of the largest CTAs.
constexpr bool kHolds64Warps = TARGET_ARCH == 800 || (TARGET_ARCH >= 900 && TARGET_ARCH < 1100);

// With at most 32 registers, an SM holds all the warps that it can.
extern "C" __global__ void __launch_bounds__(kMostWarps* kWarpSize, kHolds64Warps ? 2 : 1)
    prepass(const __grid_constant__ Params table) {
  if constexpr (kWaitsFirst) pdl_wait_and_trigger();
  int cta = blockIdx.x, index;
  if (!table.locate(cta, index)) return;
  const Record& record = table[index];
  if (kFp8 && cta < record.weight_ctas) {
    find_weight_row_scales(record, cta);
  } else {
    convert_tokens(record, cta - record.weight_ctas);
  }
}
