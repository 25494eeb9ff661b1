// Each token's picks: the experts with the largest logits, and their shares of a softmax. Of equal
// logits the lowest expert comes first. A warp takes one token, and lane p ends up with pick p.
#include "ptx/control.cuh"
#include "ptx/floats.cuh"
#include "ptx/global.cuh"

constexpr int kValues = VALUES;  // Logits of each lane.
constexpr int kWarps = WARPS;

struct Params {
  const void* logits;
  const uint8_t* is_padding;  // May be null. A token that pads a batch picks -1, with weight zero.
  float* weights;
  int* index;
  uint32_t tokens, experts, top_k;
  int renormalizes;  // The softmax is over the picks alone.
};

// Keys are ordered as their logits are, and lie above kTaken. A NaN is the largest, so that it
// reaches all of the token's weights.
constexpr uint32_t kTaken = 0, kSignBit = 0x80000000;

DEVICE uint32_t key_of(float logit) {
  const uint32_t bits = __float_as_uint(logit);
  if (logit != logit) return ~0u;
  return logit < 0.0f ? ~bits : bits | kSignBit;
}

DEVICE float logit_of(uint32_t key) {
  return __uint_as_float(key & kSignBit ? key ^ kSignBit : ~key);
}

DEVICE uint32_t largest_in_warp(const uint32_t (&keys)[kValues]) {
  uint32_t largest = keys[0];
#pragma unroll
  for (int at = 1; at < kValues; ++at) largest = max(largest, keys[at]);
  return __reduce_max_sync(kAllLanes, largest);
}

DEVICE float exponential(float value) { return ex2_approx(value * 1.44269504f); }

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    softmax_top_k(const __grid_constant__ Params params) {
  const uint32_t token = blockIdx.x * kWarps + warp_index(), lane = lane_index();
  pdl_wait_and_trigger();
  if (token >= params.tokens) return;

  const bool is_padding = params.is_padding && params.is_padding[token];
  uint32_t keys[kValues];
#pragma unroll
  for (int at = 0; at < kValues; ++at) {
    const uint32_t expert = at * kWarpSize + lane;
    const int64_t index = int64_t{token} * params.experts + min(expert, params.experts - 1);
    const uint32_t key = key_of(load_float(params.logits, index, Format::FORMAT));
    keys[at] = expert < params.experts ? key : kTaken;
  }
  uint32_t own_key = kTaken, own_expert = 0;
#pragma unroll 1
  for (uint32_t pick = 0; pick < params.top_k; ++pick) {
    const uint32_t key = largest_in_warp(keys);
    uint32_t expert = ~0u;
#pragma unroll
    for (int at = kValues - 1; at >= 0; --at)
      expert = keys[at] == key ? at * kWarpSize + lane : expert;
    expert = __reduce_min_sync(kAllLanes, expert);
#pragma unroll
    for (int at = 0; at < kValues; ++at)
      keys[at] = at * kWarpSize + lane == expert ? kTaken : keys[at];
    if (lane == pick) own_key = key, own_expert = expert;
  }

  const float largest = logit_of(__shfl_sync(kAllLanes, own_key, 0));
  const auto share_of = [&](uint32_t key) {
    return key == kTaken ? 0.0f : exponential(logit_of(key) - largest);
  };
  const float own_share = share_of(own_key);
  float total = own_share;
  if (!params.renormalizes) {
#pragma unroll
    for (uint32_t key : keys) total += share_of(key);
  }
  total = sum_in_warp(total);
  if (lane >= params.top_k) return;
  params.weights[token * params.top_k + lane] = is_padding ? 0.0f : own_share * rcp_approx(total);
  params.index[token * params.top_k + lane] = is_padding ? -1 : own_expert;
}
