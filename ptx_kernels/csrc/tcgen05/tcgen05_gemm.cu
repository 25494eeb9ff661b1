// Blackwell's NVFP4 GEMM, in every form: plain, dual, batched, listed groups and experts.
//
// One warp fills the stages by TMA, one issues the MMAs, and four write the output. With swapped
// operands, one more gathers the tokens' scales. CTAs are persistent. A cluster is a lone CTA, a
// pair that shares each MMA, or several CTAs that split the K of one tile.
#include "common/options.cuh"
#include "tcgen05/epilogue.cuh"
#include "tcgen05/main_loop.cuh"
#include "tcgen05/producer.cuh"
#include "tcgen05/token_scales.cuh"

using namespace tcgen05;

// ptx_kernels/tcgen05/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr int kBlockM = BLOCK_M, kBlockN = BLOCK_N;
  static constexpr int kCtaGroup = CTA_GROUP;  // CTAs that share each MMA.
  static constexpr bool kSwapAb = SWAP_AB;  // Weights are the MMA's rows, and tokens its columns.
  static constexpr int kTokenBoxRows = TOKEN_BOX_ROWS;
  static constexpr int kStages = STAGES;
  static constexpr int kPartialSlots = PARTIAL_SLOTS;  // For split-K; 0 without.
  static constexpr int kSmemBytes = SMEM_BYTES;
  static constexpr int kSfMapRowBytes = SF_MAP_ROW_BYTES;  // Dimension 0 of the scales' maps.
};

using Config = Tcgen05Config<Options>;
using Params = Config::Table;

constexpr int kAllocatingWarp = 0;

// Three warps share the barriers, since one thread would take as long as all of them together.
DEVICE void set_up(const Params& table, Smem<Config> smem, int warp) {
  if (elect_one_sync()) {
    if (warp == 0) {
      mbarrier_init_array<Config::kStages>(smem.full(0),
                                           Config::kCtaGroup + Config::kSwapAb * kWarpArrivals);
    } else if (warp == 1) {
      mbarrier_init_array<Config::kStages + 2>(smem.empty(0), 1);  // tmem_full follows empty.
    } else if (warp == 2) {
      mbarrier_init_array<2>(smem.tmem_empty(0), Config::kCtaGroup * kEpilogueWarps);
    } else if (warp == 3 && Config::kSplitK) {
      mbarrier_init_array<kEpilogueWarps>(smem.partials_full(0), 1);
    } else if (warp == kProducerWarp && Config::kForm != Form::list) {
      for (const TensorMap& map : table[0].maps) prefetch_tensormap(map);
    }
  }
  __syncwarp();
  // Another CTA must be running, with its barriers ready, before anything reaches it. In a split
  // only the partial sums do, so the wait comes later.
  if constexpr (Config::kCtaGroup == 2) {
    cluster_sync_relaxed();
  } else {
    if constexpr (Config::kSplitK) cluster_arrive_relaxed();
    __syncthreads();
  }
}

// Only the warps that use tmem call this, so the loads start without waiting for it.
DEVICE Tmem<Config> allocate_tmem(Smem<Config> smem, int warp) {
  // Taking every column gives both CTAs of a pair the same base.
  if (warp == kAllocatingWarp) tcgen05_alloc<Config::kCtaGroup>(smem.tmem_base(), kTmemColumns);
  tcgen05_fence_before_thread_sync();
  bar_sync<(kEpilogueWarps + 1) * kWarpSize>(1);
  tcgen05_fence_after_thread_sync();
  return {ld_shared_u32(smem.tmem_base())};
}

// A pair's barrier is relaxed, since a release would wait for the output to reach L2.
DEVICE void free_tmem(Smem<Config> smem, int warp) {
  tcgen05_fence_before_thread_sync();
  if constexpr (Config::kCtaGroup == 2) {
    cluster_sync_relaxed();
  } else {
    __syncthreads();
  }
  tcgen05_fence_after_thread_sync();
  if (warp == kAllocatingWarp) {
    tcgen05_dealloc<Config::kCtaGroup>(ld_shared_u32(smem.tmem_base()), kTmemColumns);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    tcgen05_gemm(const __grid_constant__ Params table) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  const Smem<Config> smem{smem_address(smem_buffer)};
  const int warp = warp_index();
  set_up(table, smem, warp);

  if (warp == kProducerWarp) {
    if constexpr (Config::kTilesKnownEarly) prefetch_first_weights<Config>(table);
    griddepcontrol_wait();
    run_producer_warp(table, smem);
  } else if (Config::kSwapAb && warp == kGatherWarp) {
    griddepcontrol_wait();
    run_gather_warp(table, smem);
  } else {
    const Tmem<Config> tmem = allocate_tmem(smem, warp);
    // The next launch may start only now. If it took the columns first, it would hold them while it
    // waits for us.
    pdl_wait_and_trigger();
    if (warp == kMmaWarp) {
      if (Cta<Config>::rank_in_pair() == 0) run_mma_warp(table, smem, tmem);
    } else {
      if constexpr (Config::kSplitK) cluster_wait();
      run_epilogue_warp(table, smem, tmem, warp);
    }
  }

  __syncwarp();
  if (Config::kSplitK && warp >= kEpilogueWarps) cluster_wait();
  free_tmem(smem, warp);
}
