// Exact dequantization of e2m1 codes to 16-bit floats, with shifts, masks and one multiply.
//
// A code's sign goes to bit 15, and its other three bits to the two lowest exponent bits and the
// highest mantissa bit. That is its value times 2^-14 in fp16, or 2^-126 in bf16. The multiply by
// the block scale brings both to value * scale / kDequantGain, the most that fp16 scales allow.
#pragma once

#include "ptx/floats.cuh"

// A piece is 32 consecutive values of a row, or four words of codes: what one lane reads at once.
// The four lanes that share a row of an MMA's operand hold the four pieces of a block of 128.
constexpr int kPieces = 4;
constexpr int kPieceK = 32;
constexpr int kPieceBytes = kPieceK / 2;
// A panel is 8 tokens: the width of the narrowest MMA.
constexpr int kPanelTokens = 8;

constexpr float kDequantGain = 128.0f;

template <Format kAFormat>
constexpr Format kMmaFormatOf = kAFormat == Format::bf16 ? Format::bf16 : Format::fp16;
template <Format kAFormat>
constexpr float kAccGainOf = kAFormat == Format::fp4 ? kDequantGain * kDequantGain : kDequantGain;

// Two e4m3 bytes as a pair of multipliers for dequantize_word.
template <Format kFormat>
DEVICE uint32_t dequantize_scales(uint32_t bytes) {
  const uint32_t scales = cvt_f16x2_e4m3x2(bytes);
  if constexpr (kFormat == Format::fp16) {
    constexpr uint32_t kPairOf128 = 0x58005800;
    return mul_x2<kFormat>(scales, kPairOf128);
  } else {
    constexpr uint32_t kPairOfTwoTo119 = 0x7B007B00;
    const uint32_t pair = cvt_rn_x2<kFormat>(cvt_f32_f16(scales), cvt_f32_f16(scales >> 16));
    return mul_x2<kFormat>(pair, kPairOfTwoTo119);
  }
}

// How codes are shifted left. ptxas shares shifts out between the ALU and the FMA pipe, by the
// instructions of the whole kernel. In a dequantizing loop the ALU pipe is the busier one, so a
// kernel with much other code multiplies instead, by powers of two that ptxas cannot know.
struct Shifts {
  DEVICE uint32_t left(uint32_t value, int bits) const { return value << bits; }
};

struct Multiplies {
  const uint32_t* powers_of_two;

  DEVICE uint32_t left(uint32_t value, int bits) const { return value * powers_of_two[bits]; }
};

// One instruction; written out, the compiler would merge it with later masks into more.
template <uint32_t kMask>
DEVICE uint32_t select_bits(uint32_t where_set, uint32_t where_clear) {
  constexpr int kThirdPicksFirstOrSecond = 0xE4;
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;"
      : "=r"(result)
      : "r"(where_set), "r"(where_clear), "n"(kMask), "n"(kThirdPicksFirstOrSecond));
  return result;
}

// Eight codes that share a scale. Pair p holds codes p and p + 4.
template <Format kFormat, typename Shift = Shifts>
DEVICE void dequantize_word(uint32_t (&pairs)[4], uint32_t codes, uint32_t scale,
                            Shift shift = {}) {
  if constexpr (kFormat == Format::fp16) {
    constexpr uint32_t kSigns = 0x80808080, kValue = 0x8E008E00;
    const uint32_t even = select_bits<kSigns>(shift.left(codes, 4), shift.left(codes, 1));
    const uint32_t odd = select_bits<kSigns>(codes, codes >> 3);
    pairs[0] = shift.left(even, 8) & kValue;
    pairs[1] = shift.left(odd, 8) & kValue;
    pairs[2] = even & kValue;
    pairs[3] = odd & kValue;
  } else {
    constexpr uint32_t kSigns = 0x88008800, kValue = 0x81C081C0;
    const uint32_t low = select_bits<kSigns>(shift.left(codes, 8), shift.left(codes, 2));
    const uint32_t high = select_bits<kSigns>(codes, codes >> 6);
    pairs[0] = shift.left(low, 4) & kValue;
    pairs[1] = low & kValue;
    pairs[2] = shift.left(high, 4) & kValue;
    pairs[3] = high & kValue;
  }
#pragma unroll
  for (uint32_t& pair : pairs) pair = mul_x2<kFormat>(pair, scale);
}

// The prmt selector with which dequantize_byte picks a byte of its word.
DEVICE uint32_t byte_selector(uint32_t byte) { return byte * 0x1111 + 0xC480; }

// Two adjacent codes as a pair. Per code this takes a third more instructions than dequantize_word.
template <Format kFormat, typename Shift = Shifts>
DEVICE uint32_t dequantize_byte(uint32_t codes, uint32_t selector, uint32_t scale,
                                Shift shift = {}) {
  // Each half gets its code in bits 4 to 7, and copies of the code's sign in the bits above.
  const uint32_t spread = prmt(shift.left(codes, 4), codes, selector);
  const uint32_t pair = kFormat == Format::fp16 ? shift.left(spread, 5) & 0x8E008E00
                                                : shift.left(spread, 2) & 0x81C081C0;
  return mul_x2<kFormat>(pair, scale);
}

// Blackwell converts a byte of codes to fp16 in one instruction.
template <Format kFormat>
constexpr bool kHasE2m1Cvt = kFormat == Format::fp16 && TARGET_ARCH >= 1000;

// Two e4m3 bytes as a pair of multipliers for dequantize_word_in_order.
template <Format kFormat>
DEVICE uint32_t dequantize_scales_in_order(uint32_t bytes) {
  constexpr uint32_t kPairOfOneOver128 = 0x20002000;
  if constexpr (kHasE2m1Cvt<kFormat>)
    return mul_x2<kFormat>(cvt_f16x2_e4m3x2(bytes), kPairOfOneOver128);
  return dequantize_scales<kFormat>(bytes);
}

// Eight codes that share a scale. Pair p holds codes 2p and 2p + 1.
template <Format kFormat>
DEVICE void dequantize_word_in_order(uint32_t (&pairs)[4], uint32_t codes, uint32_t scale) {
  if constexpr (kHasE2m1Cvt<kFormat>) cvt_f16x8_e2m1x8(pairs, codes);
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    pairs[p] = kHasE2m1Cvt<kFormat> ? mul_x2<kFormat>(pairs[p], scale)
                                    : dequantize_byte<kFormat>(codes, byte_selector(p), scale);
  }
}

// Eight 16-bit floats, paired as dequantize_word pairs its codes.
DEVICE void pair_like_codes(uint32_t (&pairs)[4], const uint32_t* values) {
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    pairs[p] = __byte_perm(values[p / 2], values[p / 2 + 2], p % 2 ? 0x7632 : 0x5410);
  }
}

// The inverse of pair_like_codes.
DEVICE void pair_in_order(uint32_t (&values)[4], const uint32_t (&pairs)[4]) {
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    values[at] = __byte_perm(pairs[at % 2 * 2], pairs[at % 2 * 2 + 1], at / 2 ? 0x7632 : 0x5410);
  }
}
