// How a buffer passes from one user to the next. Every family hands its buffers over through these.
//
// TMA and the tensor cores reach smem through the async proxy. ld.shared, ldmatrix, st.shared and
// cp.async go through the generic proxy. An mbarrier orders accesses within a proxy, but not across
// the two: a warp can arrive while its loads are still queued, and a TMA load that the arrival lets
// go can overtake them. That happens when another stream's kernel keeps the same SM busy. Moving
// the arrival below the MMAs does not help, since ptxas schedules it above them again.
//
//   Last user of the buffer    Next user           What makes it safe
//   a warp, generic proxy      TMA or an MMA       hand_over: a proxy fence, then the arrival
//   wgmma                      TMA or cp.async     hand_over_after_wgmma, after wgmma_wait
//   tcgen05.mma, tcgen05.cp    TMA or a warp       hand_over_after_tcgen05: the tensor core arrives
//   tcgen05.ld                 tcgen05.mma         hand_over_tmem, after tcgen05_wait_ld
//   cp.async, or a warp        a warp, or cp.async take_over_from_cp_async: one proxy, one barrier
//   the same, within one warp                      take_over_in_warp, and hand_back_in_warp
//   a TMA store                a warp              take_back_from_tma_store
//   a TMA load                 anyone              its complete_tx, which includes the proxy fence
//
// The PTX interpreter in the tests reports a hand-over that lacks its wait or its fence.
#pragma once

#include "ptx/async_copy.cuh"
#include "ptx/control.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/pair.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"

// A place in a ring of stages. Consumers wait for `phase`, producers for its opposite.
struct PipelineState {
  uint32_t stage = 0;
  uint32_t phase = 0;

  // `step` is at most `stages`.
  DEVICE void advance(uint32_t stages, uint32_t step = 1) {
    stage += step;
    if (stage >= stages) {
      stage -= stages;
      phase ^= 1;
    }
  }
};

// Orders the whole warp's earlier smem loads and stores before whatever one of its lanes does next.
DEVICE void finish_smem_accesses() {
  fence_proxy_async();
  __syncwarp();
}

// The warp has finished reading or writing the buffer that `barrier` guards. All lanes call this.
DEVICE void hand_over(uint32_t barrier, uint32_t lane = lane_index()) {
  finish_smem_accesses();
  mbarrier_arrive_as_warp(barrier, lane);
}

// The warp has waited for every wgmma of this stage, and all that it loaded from the stage went
// into their operands. So those loads have finished too. They need no fence, which would slow the
// main loop by about a fifth.
DEVICE void hand_over_after_wgmma(uint32_t barrier, uint32_t lane) {
  mbarrier_arrive_as_warp(barrier, lane);
}

// Called by the thread that issued the tcgen05 copies and MMAs, which may still be running.
template <int kCtaGroup>
DEVICE void hand_over_after_tcgen05(uint32_t barrier) {
  tcgen05_commit<kCtaGroup>(barrier);
}

// The warp has waited for its loads from tmem. The barrier may lie in the other CTA of a pair.
DEVICE void hand_over_tmem(uint32_t barrier) {
  tcgen05_fence_before_thread_sync();
  __syncwarp();
  if (lane_index() == 0) mbarrier_arrive_cluster(barrier);
}

// The warpgroup has written a staging buffer. Any of its threads may then issue the TMA store.
DEVICE void hand_to_tma_store(uint32_t warpgroup) {
  fence_proxy_async();
  bar_sync_warpgroup(warpgroup);
}

// Returns when the warpgroup may overwrite its staging buffer. Only the thread that issued a store
// can wait for it.
DEVICE void take_back_from_tma_store(uint32_t warpgroup, bool issued_store) {
  if (issued_store) tma_store_wait_read();
  bar_sync_warpgroup(warpgroup);
}

// All threads of the CTA call this. Every thread's copies have then landed, but for its latest
// kPending groups, and cp.async may overwrite whatever any warp has read.
template <int kPending>
DEVICE void take_over_from_cp_async() {
  cp_async_wait<kPending>();
  __syncthreads();
}

// As take_over_from_cp_async, for a buffer that only this warp copies into and reads.
template <int kPending>
DEVICE void take_over_in_warp() {
  cp_async_wait<kPending>();
  __syncwarp();
}

// The warp has read such a buffer. Any of its lanes may now copy into it again.
DEVICE void hand_back_in_warp() { __syncwarp(); }
