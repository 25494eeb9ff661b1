// Brings a pick's token into smem, as the MMA's operand. In W4A4 it is quantized on the way.
//
// A block of 128 values lies as [word][piece][8 values, paired like codes], so the four lanes of a
// row read adjacent vectors. The last block is filled up with zeros.
#pragma once

#include "moe_gemv/config.cuh"
#include "ptx/shared.cuh"
#include "quantize/rounding.cuh"

namespace gemv {

constexpr int kTokenBlockBytes = kBlockK * 2;
constexpr int kTokenWordBytes = kPieces * 16;

// The warps of a pick do this together. A thread takes 16 values at a time.
template <typename Config>
class TokenStager {
 public:
  DEVICE TokenStager(const Params& params, const Place<Config>& place)
      : params_(params),
        row_(params.group.a.data +
             uint64_t{place.pick / params.picks_per_input} * blocks() * kBytes),
        first_(place.k_warp * kWarpSize + lane_index()),
        first_warp_(place.slot * params.k_warps),
        first_address_(address_of(first_)) {}

  DEVICE void prefetch() const {
    first_address_.prefetch();
    if constexpr (kHasInputScale) params_.input_scales.prefetch();
  }

  DEVICE void start() { load(held_, first_address_); }

  // It waits for its loads, so others that are needed soon should be issued first.
  DEVICE void find_input_scale() {
    if constexpr (kHasInputScale) scale_ = params_.input_scales.template largest<Config::kIsDown>();
  }

  // Returns the token's global scale. The caller makes the barrier that publishes the token.
  DEVICE float finish(uint32_t destination) {
    if constexpr (Config::kARowScales) scale_ = dynamic_global_scale(largest_in_row());
    const uint32_t end = round_up(params_.group.k, kBlockK) / kBlockValues;
#pragma unroll 1
    for (uint32_t block = first_; block < end; block += stride()) {
      if (block != first_) load(held_, address_of(block));
      uint32_t pairs[2][4] = {};
      if (block < blocks()) convert(pairs, block);
      const uint32_t at = destination + block / 8 * kTokenBlockBytes +
                          block % 2 * 2 * kTokenWordBytes + block % 8 / 2 * 16;
      st_shared_v4(at, pairs[0]);
      st_shared_v4(at + kTokenWordBytes, pairs[1]);
    }
    return scale_;
  }

 private:
  static constexpr bool kHasInputScale = Config::kScalesTokens && !Config::kARowScales;
  using Block = Vector[kBlockVectors];
  static constexpr int kBytes = sizeof(Block);

  DEVICE uint32_t blocks() const { return uint32_t(params_.group.k) / kBlockValues; }
  DEVICE uint32_t stride() const { return params_.k_warps * kWarpSize; }

  // A thread past the row's end repeats the last block, which leaves the amax as it is.
  DEVICE GlobalAddress address_of(uint32_t block) const {
    return row_ + min(block, blocks() - 1) * kBytes;
  }

  static DEVICE void load(Block& values, GlobalAddress address) {
#pragma unroll
    for (int at = 0; at < kBlockVectors; ++at) (address + at * 16).load(values[at]);
  }

  DEVICE float largest_in_row() const {
    __shared__ float of_warp[kMostWarps];
    float largest = largest_finite_magnitude(held_);
#pragma unroll 1
    for (uint32_t block = first_ + stride(); block < blocks(); block += stride()) {
      Block values;
      load(values, address_of(block));
      largest = fmaxf(largest, largest_finite_magnitude(values));
    }
    largest = largest_in_warp(largest);
    if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
    __syncthreads();
    return largest_in_warp(of_warp[first_warp_ + min(lane_index(), params_.k_warps - 1)]);
  }

  DEVICE void convert(uint32_t (&pairs)[2][4], uint32_t block) const {
    if constexpr (Config::kAFormat == Format::fp4) {
      const Quantized quantized = quantize_block(held_, row_ + block * kBytes, scale_);
      const uint32_t scale = dequantize_scales<Format::fp16>(quantized.scale * 0x101);
      dequantize_word<Format::fp16>(pairs[0], quantized.codes.x, scale);
      dequantize_word<Format::fp16>(pairs[1], quantized.codes.y, scale);
    } else if constexpr (kFormat == Format::fp32) {
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const int first = index / 4 * 8 + index % 4;
        pairs[index / 4][index % 4] = cvt_rn_x2<Config::kMmaFormat>(
            value_at<kFormat>(held_, first), value_at<kFormat>(held_, first + 4));
      }
    } else {
      pair_like_codes(pairs[0], held_[0]);
      pair_like_codes(pairs[1], held_[1]);
    }
  }

  const Params& params_;
  const uint8_t* const row_;
  const uint32_t first_, first_warp_;
  const GlobalAddress first_address_;
  Block held_;
  float scale_ = 1.0f;
};

}  // namespace gemv
