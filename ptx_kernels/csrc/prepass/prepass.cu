// The launch before a GEMM that converts its tokens. For FP8, further CTAs scan the weights'
// scales.
#include "prepass/tokens.cuh"
#include "prepass/weight_scales.cuh"

// With at most 32 registers, an SM holds all the warps that it can.
extern "C" __global__ void __launch_bounds__(kMostWarps* kWarpSize, 2)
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
