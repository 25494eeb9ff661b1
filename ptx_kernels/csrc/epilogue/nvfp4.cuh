// An output in NVFP4, for the next GEMM of a W4A4 layer. No quantizer then runs between the two.
//
// Values are first rounded to the output format, so the bits are those that the quantizer gives.
#pragma once

#define X_FORMAT OUT_FORMAT

#include "common/group.cuh"
#include "quantize/input_scales.cuh"
#include "quantize/rounding.cuh"

// ptx_kernels/nvfp4_output/operands.py builds this struct.
struct Nvfp4Output {
  uint2* codes;
  uint8_t* scales;
  float* global_scale;
  InputScales input_scales;  // Those of the next GEMM.
};

// The padding of the scales stays unwritten. N is a multiple of 16, and there is one matrix.
template <typename Config, bool = Config::kQuantizesOut>
class Nvfp4Writer {
 public:
  // All lanes call this.
  DEVICE explicit Nvfp4Writer(const typename Config::Record& record)
      : group_(record.group),
        output_(record.nvfp4),
        global_scale_(output_.input_scales.largest()) {}

  // The 16 values of a token from `column` on.
  DEVICE void store(const Vector (&values)[kBlockVectors], int token, uint32_t column) const {
    const Quantized block = quantize_block(values, OnlyInRegisters{values}, global_scale_);
    const uint32_t row_blocks = uint32_t(group_.n) / kBlockValues, index = column / kBlockValues;
    output_.codes[int64_t{token} * row_blocks + index] = block.codes;
    const int64_t atoms = int64_t{token / kAtomRows} * ceil_div(group_.n, kAtomK) + column / kAtomK;
    output_.scales[atoms * kAtomBytes + offset_in_atom(token) + index % 4] = block.scale;
    if (token == 0 && column == 0) *output_.global_scale = global_scale_;
  }

 private:
  const Group& group_;
  const Nvfp4Output& output_;
  const float global_scale_;
};

template <typename Config>
struct Nvfp4Writer<Config, false> {
  DEVICE explicit Nvfp4Writer(const typename Config::Record&) {}
};
