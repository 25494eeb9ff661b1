// Election, named barriers, register budgets and programmatic dependent launch.
#pragma once

#include "common/base.cuh"

// True in one lane of a converged warp.
DEVICE bool elect_one_sync() {
  uint32_t elected;
  asm volatile(
      "{\n.reg .pred p;\n"
      "elect.sync _|p, 0xFFFFFFFF;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(elected));
  return elected;
}

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;

// Barrier 0 belongs to __syncthreads.
template <int kThreads>
DEVICE void bar_sync(uint32_t barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// bar.sync requires all its warps to wait at the same instruction, and this does not.
template <int kThreads>
DEVICE void barrier_sync(uint32_t barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

DEVICE void bar_sync_warpgroup(uint32_t warpgroup) { bar_sync<kWarpgroupThreads>(1 + warpgroup); }

template <int kRegisters>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Returns when the launch before this one has finished and its writes are visible.
DEVICE void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next launch start, if it has asked to start early, but only after the wait. Otherwise
// that launch could overlap the one before this, whose output other libraries' kernels read without
// waiting. So there is no function that only triggers. GPUs before sm_90 start no launch early.
DEVICE void pdl_wait_and_trigger() {
#if TARGET_ARCH >= 900
  griddepcontrol_wait();
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
