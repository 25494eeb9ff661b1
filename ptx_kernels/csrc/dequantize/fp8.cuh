// Rounding to e4m3, for `allow_fp8`. core/fp8.py is the reference.
//
// Each token and each weight row is first divided by a power of two that brings its largest value
// near the top of e4m3's range. The prepass finds those scales.
#pragma once

#include "common/group.cuh"
#include "dequantize/e2m1.cuh"
#include "ptx/shared.cuh"

struct Fp8Scales {
  float* tokens;   // [batch][M]
  float* weights;  // [gate or up][matrix][N]

  DEVICE float& of_token(const Group& group, int batch, int token) const {
    return tokens[batch * group.m + token];
  }
  DEVICE float& of_weight_row(const Group& group, int which, int matrix, int row) const {
    return weights[(int64_t{which} * group.count + matrix) * group.n + row];
  }
};

// The factors that the epilogue must apply to the sums. The prepass puts all of an FP8 token's
// factors into its scale. Only operands that were dequantized to 16 bits need a gain.
template <typename Options>
struct AccScaling {
  static constexpr bool kFp8 = Options::kMmaFormat == Format::e4m3;
  // The tensor cores apply the block scales of NVFP4 operands themselves.
  static constexpr bool kBlockScaled = Options::kMmaFormat == Format::fp4;
  static constexpr bool kScalesTokens = kFp8 || Options::kAFormat == Format::fp4;
  static constexpr float kAccGain = kFp8 || kBlockScaled ? 1.0f : kAccGainOf<Options::kAFormat>;
};

constexpr int kFp32Bias = 127, kFp32MantissaBits = 23;

DEVICE float power_of_two(int exponent) {
  return __uint_as_float((exponent + kFp32Bias) << kFp32MantissaBits);
}

// The value must not be negative. Zero gives -127, and infinity and NaN give 128.
DEVICE int exponent_of(float value) {
  return int(__float_as_uint(value) >> kFp32MantissaBits) - kFp32Bias;
}

// The exponent of the scale that puts a token's largest magnitude in [128, 256).
DEVICE int token_exponent(float amax) { return max(exponent_of(amax) - 7, -126); }

// The exponent that puts a row's largest block scale in [32, 64), so that 6 times it is below 448.
DEVICE int weight_row_exponent(float largest_scale) {
  return min(max(exponent_of(largest_scale), -9), 8) - 5;
}

// For every block scale, the e4m3 bytes of the eight magnitudes that its codes stand for. A scale
// has three mantissa bits, so the top nine bits of its fp16 form tell all of them apart.
constexpr int kFp8TableEntries = 512, kFp8EntryBytes = 8, kFp8UnusedBits = 7;
constexpr int kFp8TableBytes = kFp8TableEntries * kFp8EntryBytes;

// The CTA's first `threads` threads call this.
DEVICE void fill_fp8_table(uint32_t table, uint32_t threads) {
  for (uint32_t entry = threadIdx.x; entry < kFp8TableEntries; entry += threads) {
    const float s = cvt_f32_f16(entry << kFp8UnusedBits);
    st_shared_v2(table + entry * kFp8EntryBytes, cvt_e4m3x4(0.0f * s, 0.5f * s, s, 1.5f * s),
                 cvt_e4m3x4(2.0f * s, 3.0f * s, 4.0f * s, 6.0f * s));
  }
}

// The entries of a pair of fp16 block scales.
DEVICE void load_fp8_entries(uint32_t (&entries)[2][2], uint32_t table, uint32_t scales) {
  const uint32_t offsets = scales >> (kFp8UnusedBits - 3) & 0x0FF80FF8;
  ld_shared_v2(entries[0], table + (offsets & 0xFFFF));
  ld_shared_v2(entries[1], table + (offsets >> 16));
}

// Eight codes as eight e4m3 bytes, in order. `ones` is a pair of fp16 ones.
template <typename Shift = Shifts>
DEVICE void look_up_fp8(uint32_t& first, uint32_t& second, uint32_t codes,
                        const uint32_t (&entry)[2], uint32_t ones, Shift shift = {}) {
  constexpr uint32_t kSigns = 0x80808080;
  const uint32_t low = codes & 0x77777777, shifted = shift.left(codes, 4);
  // This is a shift by 16 on the FMA pipe, since the ALU pipe is the busier one here.
  const uint32_t high = mul_x2<Format::fp16>(broadcast_half(low, true), ones);
  first = prmt(entry[0], entry[1], low) ^ (prmt(shifted, codes, 0x5140) & kSigns);
  second = prmt(entry[0], entry[1], high) ^ (prmt(shifted, codes, 0x7362) & kSigns);
}
