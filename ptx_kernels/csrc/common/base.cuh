// Integer types and helpers. NVRTC has no standard headers.
#pragma once

using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
using int64_t = long long;

// The architecture whose instructions may be used. A stand-in sets it to an older one.
#ifndef TARGET_ARCH
#define TARGET_ARCH __CUDA_ARCH__
#endif

#define DEVICE __device__ __forceinline__

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

DEVICE constexpr uint32_t ceil_div(uint32_t value, uint32_t divisor) {
  return (value + divisor - 1) / divisor;
}

DEVICE constexpr uint32_t round_up(uint32_t value, uint32_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpSize, 0); }

// Every lane gets the same bits.
DEVICE float sum_in_warp(float value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// The sum over this lane and all lower ones.
DEVICE int running_sum_in_warp(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

DEVICE uint32_t smem_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Keeps a value in a register. ptxas would otherwise recompute it in every turn of a main loop.
DEVICE uint32_t opaque(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_index()); }

// Tells ptxas that all lanes hold this value, so that it may live in a uniform register.
DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// threadIdx.x, read anew, so that nothing derived from it occupies a register during a main loop.
DEVICE uint32_t fresh_thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
