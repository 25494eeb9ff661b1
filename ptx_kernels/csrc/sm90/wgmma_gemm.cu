// Hopper's NVFP4 product, in every form: plain, dual, batched, listed groups and experts.
//
// The last warpgroup fills a ring of stages, each 128 deep in K. The others decode weights, run
// wgmma and write the output. Blocks are persistent, so the ring refills during an epilogue. A
// cluster of several blocks splits K and gets one tile, since its sums pass through the ring.
#include "sm90/output.cuh"
#include "sm90/producers.cuh"

DEVICE void consume(const Table& table, Shared shared, int warp) {
  WorkQueue queue(table);
  Ring ring;
  for (Work work; queue.next(work);) {
    const Group& group = table[work.tile.group].group;
    const EpilogueInputs inputs(group, work.tile, warp);
    Sums sums = {};
    const WeightReader reader(work.tile, warp, group.k);
    if constexpr (kUsesWgmma) {
      accumulate_with_wgmma(sums, work, reader, shared, ring);
    } else {
      accumulate_with_mma_sync(sums, work, reader, shared, ring);
    }
    const OutputWriter writer(group, work.tile, inputs, shared);
    if (cluster_size() > 1) return write_split_sums(sums, work, writer, warp, shared);
    write_whole_sums(sums, work, writer);
  }
  attend_split_barriers();
}

DEVICE void set_up(const Table& table, Shared shared, int warp) {
  if (warp == 0) {
    for (int stage = lane_index(); stage < kStages; stage += kWarpSize) {
      mbarrier_init(shared.full(stage), 1 + (kExpands ? kExpandingWarps * kWarpArrivals : 1));
      mbarrier_init(shared.empty(stage), kConsumerWarps * kWarpArrivals);
      mbarrier_init(shared.raw(stage), 1);
    }
    fence_mbarrier_init();
  }
  if (kForm != Form::list && warp == 1 && elect_one()) {
    for (const TensorMap& map : table[0].maps) prefetch_tensor_map(map);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    wgmma_gemm(const __grid_constant__ Table table) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const Shared shared{shared_address(shared_memory)};
  const int warp = warp_index();
  // An expand.cu that started early would crowd onto the few free SMs, and run slower.
  if constexpr (kExpands) release_next_launch();
  set_up(table, shared, warp);
  // Where expand.cu runs, it has waited for all earlier launches before it lets this one start.
  if constexpr (kExpands) wait_for_previous_launch();

  if (warp < kConsumerWarps) {
    if constexpr (CONSUMER_REGISTERS > 0) grow_registers<CONSUMER_REGISTERS>();
    consume(table, shared, warp);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) shrink_registers<PRODUCER_REGISTERS>();
    const int role = warp - kConsumerWarps;
    if (role == 0) {
      produce_weights(table, shared);
    } else if constexpr (kExpands) {
      make_panels(table, shared, role - 1);
    } else if (role == 1) {
      load_panels(table, shared);
    }
    attend_split_barriers();
  }
}
