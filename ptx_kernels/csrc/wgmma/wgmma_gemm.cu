// Hopper's NVFP4 GEMM, in every form: plain, dual, batched, listed groups and experts.
//
// The last warpgroup fills a ring of stages in smem. The others, the consumers, dequantize weights
// in registers, run wgmma and write the output. CTAs are persistent, so the ring refills during an
// epilogue. docs/hopper.md has a picture.
#include "wgmma/gather.cuh"
#include "wgmma/main_loop.cuh"
#include "wgmma/producers.cuh"
#include "wgmma/split_k.cuh"
#include "wgmma/tma_store.cuh"

using namespace wgmma;

// ptx_kernels/wgmma/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr int kBlockM = BLOCK_M;
  static constexpr int kBlockK = BLOCK_K;
  static constexpr int kNarrowestMma = NARROWEST_MMA;  // The smallest MMA N, in tokens.
  static constexpr int kWidthStep = WIDTH_STEP;        // Between the MMA N sizes that are compiled.
  static constexpr int kLowestM = LOWEST_M;            // The least block_m with few experts.
  static constexpr int kRowWarpgroups = ROW_WARPGROUPS;  // Consumers with rows of their own.
  static constexpr int kKWarpgroups = K_WARPGROUPS;  // Consumers that split the K of the same rows.
  static constexpr bool kOverlaps = OVERLAPS;        // See overlap.cuh.
  static constexpr int kSplitRuns = SPLIT_RUNS;      // See split_k.cuh.
  static constexpr int kMmasPerGroup = MMAS_PER_GROUP, kGroupsInFlight = GROUPS_IN_FLIGHT;

  static constexpr bool kPermuted = PERMUTED;  // The MMAs read tokens whose K is permuted.
  static constexpr bool kFused = FUSED;        // This kernel permutes them itself.
  static constexpr bool kPrepass = PREPASS;    // The tokens come from prepass.cu.
  static constexpr bool kGathered = GATHERED;  // It wrote each token once, not each pick.
  static constexpr Format kMmaFormat = Format::MMA_FORMAT;

  static constexpr bool kWholeKBlocks = WHOLE_K_BLOCKS;
  // Output rows are whole 16 bytes of 16-bit values.
  static constexpr bool kWideStores = WIDE_STORES;
  static constexpr int kStagingTokens = STAGING_TOKENS;  // Per TMA store; 0 to store directly.
  static constexpr bool kCanStream = CAN_STREAM;

  static constexpr int kSfbAtomRows = SFB_ATOM_ROWS;  // Rows of atoms that a tile can span.
  static constexpr int kMaxStages = MAX_STAGES;
  static constexpr int kStageBytes = STAGE_BYTES, kHeaderBytes = HEADER_BYTES;
  // For setmaxnreg; 0 if the consumers have enough as they are.
  static constexpr int kProducerRegisters = PRODUCER_REGISTERS;
  static constexpr int kConsumerRegisters = CONSUMER_REGISTERS;
};

using Config = WgmmaConfig<Options>;
using Params = Config::Params;

// A kernel with a prepass lets the next launch start only after a main loop. That is probably a
// prepass too, whose CTAs would otherwise all go to the few idle SMs. But what follows the experts
// of a long prompt has CTAs for every SM.
DEVICE void wait_for_previous_launch() {
  constexpr bool kManyTokens =
      Config::kGathered || (Config::kFp8 && Config::kForm == Form::experts);
  if constexpr (!Config::kPrepass || kManyTokens) {
    pdl_wait_and_trigger();
  } else {
    griddepcontrol_wait();
  }
}

// A template, so that only the chosen reader is compiled.
template <typename Config>
DEVICE auto weight_reader(const WeightRows<Config>& rows, int k,
                          const WarpEpilogue<Config>& epilogue, Smem<Config> smem) {
  if constexpr (Config::kFp8) {
    return Fp8Weights<Config>(rows, k, epilogue.fp8_row_scales, smem.fp8_table());
  } else if constexpr (Config::kPermuted) {
    return PermutedWeights<Config>(rows, k);
  } else {
    return NaturalWeights<Config>(rows, k);
  }
}

// The last consumers, which take no part in `prefetch_weights`.
DEVICE bool initializes_barriers(int warp) { return warp / 2 == Config::kConsumerWarps / 2 - 1; }

DEVICE void begin_consuming(Smem<Config> smem) {
  if (!initializes_barriers(uniform(fresh_thread_index() / kWarpSize))) smem.wait_for_set_up();
  if constexpr (Config::kFp8) {
    constexpr int kThreads = Config::kConsumerWarps * kWarpSize;
    fill_fp8_table(smem.fp8_table(), kThreads);
    bar_sync<kThreads>(kConsumersBarrier);
  }
}

template <typename Config>
DEVICE void run_consumer_warp(const Params& params, Smem<Config> smem, SplitK<Config> split_k,
                              int warp) {
  const int row_warp = warp % Config::kRowWarps;
  const int k_warpgroup = Config::kKWarpgroups > 1 ? warp / Config::kRowWarps : 0;
  auto scheduler = scheduler_of<Config>(params);
  MainLoop<Config> main_loop(params, smem, k_warpgroup);
  bool is_first = true;
  for (Work work; scheduler.next(work); is_first = false) {
    const auto& record = params.table[work.group];
    const Group& group = record.group;
    if (is_first) begin_consuming(smem);
    if (Config::kTilesKnownEarly && is_first) {
      // An FP8 kernel seldom fits on an SM beside its prepass, so it starts too late to gain.
      if constexpr (!Config::kFp8) prefetch_weights<Config>(group, work);
      wait_for_previous_launch();
    }
    const WarpEpilogue<Config> epilogue(group, record.fp8_scales, work, row_warp);
    auto scales = load_token_scales(epilogue, smem);
    typename Config::Accumulators acc = {};
    const Work own = share_of_k<Config>(work, warp);
    main_loop.skip(own.k_begin - work.k_begin);
    main_loop.run(acc, own, weight_reader({work, row_warp}, group.k, epilogue, smem));
    main_loop.skip(work.k_end - own.k_end);
    // The wait is long over. See `wait_for_previous_launch` for why the trigger comes here.
    if constexpr (Config::kPrepass) pdl_wait_and_trigger();

    if (split_k.is_split()) {
      return split_k.reduce_and_store(acc, work, epilogue);
    } else if (Config::kCanStream && work.slot >= 0) {
      store_partials<Config>(acc, work, params.stream_k);
    } else if constexpr (Config::kStagingTokens > 0) {
      store_by_tma(acc, work, epilogue, scales, record, smem.base + params.buffer_offset);
    } else {
      store_directly(acc, work, epilogue, scales);
    }
  }
  if (is_first) begin_consuming(smem);
  main_loop.join_fragments();
  // The staging buffer must outlive the stores that read it.
  if constexpr (Config::kStagingTokens > 0) tma_store_wait_read();
  split_k.wait_for_buffers(true);
}

// mbarrier.init runs on the uniform datapath, so lanes would take turns at it, with a fence each.
// One lane of each of two warps is much faster.
DEVICE void set_up(const Params& params, Smem<Config> smem, bool is_last_warp) {
  constexpr int kStages = Config::kMaxStages;
  constexpr int kTokenArrivals = Config::kFused || Config::kGathered ? kWarpArrivals : 1;
  if (elect_one_sync()) {
    if (is_last_warp) {
      if constexpr (Config::kForm == Form::experts) {
        GlobalAddress(params.table[0].group.offsets).prefetch();
      }
      mbarrier_init_array<kStages>(smem.empty(0), Config::kRowWarps * kWarpArrivals);
      mbarrier_init_array<Config::kConsumerWarps>(smem.partials_full(0), 1);
    } else {
      if constexpr (Config::kForm != Form::list) {
        for (const TensorMap& map : params.table[0].maps) prefetch_tensormap(map);
      }
      mbarrier_init_array<kStages>(smem.full(0), 1 + kTokenArrivals);
      if constexpr (Config::kFused || Config::kGathered) {
        mbarrier_init_array<kStages>(smem.landed(0), Config::kGathered ? kGatherThreads : 1);
      }
    }
  }
  __syncwarp();
}

template <typename Config>
DEVICE void run_producer_warpgroup(const Params& params, Smem<Config> smem, uint32_t warp) {
  // Only tiles of up to 64x64 use a stage up so fast that a second pair of warps pays.
  constexpr int kTurns = Config::kKWarpgroups > 1 && Config::kBlockM <= 64 ? 2 : 1;
  if constexpr (Config::kFused) {
    run_producer_warp<Config, true, true>(params, smem, warp, kWarpgroupWarps);
  } else if constexpr (Config::kGathered) {
    if (warp == 0) return run_producer_warp<Config, true, false>(params, smem, 0, 1);
    smem.wait_for_set_up();
    if (warp <= kGatherWarps) return run_gather_warp(params, smem, warp - 1);
    run_fence_warp(params, smem);
  } else if (warp >= 2 * kTurns) {
    smem.wait_for_set_up();
  } else if (warp % 2 == 0) {
    // With a warp each for weights and tokens, a stage is refilled sooner.
    run_producer_warp<Config, true, false>(params, smem, warp / 2, kTurns);
  } else {
    run_producer_warp<Config, false, true>(params, smem, warp / 2, kTurns);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    wgmma_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  params.caching.prefetch<Config>(params.table[0].group);
  const Smem<Config> smem{uniform(smem_address(smem_buffer))};
  const int warp = warp_index();
  const SplitK<Config> split_k(params, smem);
  if (initializes_barriers(warp)) set_up(params, smem, warp % 2);
  split_k.begin();
  // Otherwise each warp that reads global memory waits once it has found its first tile.
  if constexpr (!Config::kTilesKnownEarly) wait_for_previous_launch();

  if (warp < Config::kConsumerWarps) {
    if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_inc<Config::kConsumerRegisters>();
    // These warps have had no time to find their tile, and the producers must not wait for that.
    if (initializes_barriers(warp)) smem.wait_for_set_up();
    run_consumer_warp(params, smem, split_k, warp);
  } else {
    if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_dec<Config::kProducerRegisters>();
    run_producer_warpgroup(params, smem, warp - Config::kConsumerWarps);
    split_k.wait_for_buffers(false);
  }
}
