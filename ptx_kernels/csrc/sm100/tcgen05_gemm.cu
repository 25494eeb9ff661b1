// Blackwell's NVFP4 product, in every form: plain, dual, batched, listed groups and experts.
//
// One warp fills a ring of stages, each 256 deep in K; one issues the MMAs; four write the output.
// Blocks are persistent. A cluster is a lone block, a pair that shares each MMA, or several blocks
// that split the K of one tile.
#include "sm100/drain.cuh"
#include "sm100/main_loop.cuh"
#include "sm100/producer.cuh"

// All threads of the block or of the cluster meet, which also orders their tcgen05 work.
template <bool kWholeCluster>
DEVICE void synchronize() {
  __syncwarp();
  tensor_fence_before_sync();
  if constexpr (kWholeCluster) {
    cluster_sync();
  } else {
    __syncthreads();
  }
  tensor_fence_after_sync();
}

DEVICE Tensor set_up(const Table& table, Shared shared, int warp) {
  if (warp == 0 && elect_one()) {
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(shared.full(stage), kGroup);
      mbarrier_init(shared.empty(stage), 1);
    }
    for (int round = 0; round < 2; ++round) {
      mbarrier_init(shared.summed(round), 1);
      mbarrier_init(shared.drained(round), kGroup * kEpilogueWarps);
    }
    fence_mbarrier_init();
  }
  if (kForm != Form::list && warp == kProducerWarp && elect_one()) {
    for (const OperandMaps& maps : table[0].maps) {
      prefetch_tensor_map(maps.codes);
      prefetch_tensor_map(maps.scales);
    }
  }
  // The peer must be running, with its barriers ready, before anything reaches it.
  if constexpr (kGroup == 2) {
    __syncwarp();
    cluster_sync_relaxed();
  }
  // Taking every column gives both blocks of a pair the same base.
  if (warp == kMmaWarp) allocate_tensor_memory<kGroup>(shared.tensor_base_word(), kTensorColumns);
  synchronize<false>();
  return {load_shared_u32(shared.tensor_base_word())};
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    tcgen05_gemm(const __grid_constant__ Table table) {
  extern __shared__ __align__(1024) uint8_t shared_memory[];
  const Shared shared{shared_address(shared_memory)};
  const int warp = warp_index();
  const Tensor tensor = set_up(table, shared, warp);
  // Not before the allocation: a later launch that took the columns would wait for us for ever.
  release_next_launch();
  wait_for_previous_launch();

  if (warp == kProducerWarp) {
    produce(table, shared);
  } else if (warp == kMmaWarp) {
    if (rank_in_group() == 0) multiply(table, shared, tensor);
  } else {
    drain(table, shared, tensor, warp);
  }

  synchronize<kGroup == 2 || kSplitsK>();
  if (warp == kMmaWarp) free_tensor_memory<kGroup>(tensor.base, kTensorColumns);
  if constexpr (kSplitsK) {
    reduce_partials(table, shared);
    synchronize<true>();  // A block's shared memory ends with the block.
  }
}
