// Copies its own parameter to global memory. Unlike a copy from the host, this needs no pinned
// buffer to outlive the call, so a captured graph can replay it.
#include "common/base.cuh"

struct Params {
  uint64_t payload[PAYLOAD_BYTES / 8];
  uint64_t* destination;
  int words;
};

extern "C" __global__ void upload(const __grid_constant__ Params params) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < params.words) params.destination[index] = params.payload[index];
#if TARGET_ARCH >= 900
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
#endif
}
