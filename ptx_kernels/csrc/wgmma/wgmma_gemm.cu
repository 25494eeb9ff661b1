// Hopper's NVFP4 GEMM, in every form: plain, dual, batched, listed groups and experts.
//
// The last warpgroup fills a ring of stages in smem. The others, the consumers, dequantize weights
// in registers, run wgmma and write the output. CTAs are persistent, so the ring refills during an
// epilogue. docs/hopper.md has a picture.
#include "wgmma/converter.cuh"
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

// A kernel with a prepass lets no launch start early, not even its own reduce.cu. The next call
// probably has a prepass too, whose CTAs would crowd onto the few idle SMs and run slower there.
// But what follows the experts of a long prompt has CTAs for every SM.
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

template <typename Config>
DEVICE void run_consumer_warp(const Params& params, Smem<Config> smem, SplitK<Config> split_k,
                              int warp) {
  const int row_warp = warp % Config::kRowWarps;
  const int k_warpgroup = Config::kKWarpgroups > 1 ? warp / Config::kRowWarps : 0;
  WorkScheduler<Config> scheduler(params);
  MainLoop<Config> main_loop(smem, params.stages, k_warpgroup);
  bool is_first = true;
  for (Work work; scheduler.next(work); is_first = false) {
    const auto& record = params.table[work.group];
    const Group& group = record.group;
    if (Config::kTilesKnownEarly && is_first) {
      // An FP8 kernel seldom fits on an SM beside its prepass, so it starts too late to gain.
      if constexpr (!Config::kFp8) prefetch_weights<Config>(group, work);
      wait_for_previous_launch();
    }
    const WarpEpilogue<Config> epilogue(group, record.fp8_scales, work, row_warp);
    auto scales = load_token_scales(epilogue, smem);
    typename Config::Accumulators acc = {};
    main_loop.run(acc, work, weight_reader({work, row_warp}, group.k, epilogue, smem));

    if (Config::kWideStores && split_k.parts() == 2) {
      return split_k.swap_and_store(acc, work, epilogue);
    } else if (Config::kKWarpgroups > 1 || split_k.parts() > 1) {
      return split_k.reduce_and_store(acc, work, epilogue);
    } else if (Config::kCanStream && work.slot >= 0) {
      store_partials<Config>(acc, work, params.stream_k);
    } else if constexpr (Config::kStagingTokens > 0) {
      store_by_tma(acc, work, epilogue, scales, record, smem.base + params.buffer_offset);
    } else {
      store_directly(acc, work, epilogue, scales);
    }
  }
  main_loop.join_fragments();
  // The staging buffer must outlive the stores that read it.
  if constexpr (Config::kStagingTokens > 0) tma_store_wait_read();
  split_k.wait_for_buffers(true);
}

// mbarrier.init runs on the uniform datapath, so lanes would take turns at it, with a fence each.
// One lane of each of several warps is much faster.
DEVICE void set_up(const Params& params, Smem<Config> smem, int warp) {
  constexpr int kStages = Config::kMaxStages;
  constexpr int kTokenArrivals = Config::kFused      ? kConverterWarps * kWarpArrivals
                                 : Config::kGathered ? kWarpArrivals
                                                     : 1;
  if (elect_one_sync()) {
    if (warp == 0) {
      mbarrier_init_array<kStages>(smem.full(0), 1 + kTokenArrivals);
    } else if (warp == 1) {
      mbarrier_init_array<kStages>(smem.empty(0), Config::kRowWarps * kWarpArrivals);
    } else if (warp == 2) {
      mbarrier_init_array<Config::kConsumerWarps / kWarpgroupWarps>(
          smem.partials_full(0), Config::kKWarpgroups * kWarpgroupWarps * kWarpArrivals);
    } else if (warp == 3 && (Config::kFused || Config::kGathered)) {
      mbarrier_init_array<kStages>(smem.landed(0), Config::kGathered ? kGatherThreads : 1);
    } else if (warp == 4 && Config::kForm != Form::list) {
      for (const TensorMap& map : params.table[0].maps) prefetch_tensormap(map);
    } else if (warp == 5 && Config::kForm == Form::experts) {
      GlobalAddress(params.table[0].group.offsets).prefetch();
    }
  }
  __syncwarp();
  if constexpr (Config::kFp8) fill_fp8_table(smem.fp8_table());
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1)
    wgmma_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t smem_buffer[];
  const Smem<Config> smem{uniform(smem_address(smem_buffer))};
  const int warp = warp_index();
  set_up(params, smem, warp);
  const SplitK<Config> split_k(params, smem);
  split_k.begin();
  // Otherwise each warp that reads global memory waits once it has found its first tile.
  if constexpr (!Config::kTilesKnownEarly) wait_for_previous_launch();

  if (warp < Config::kConsumerWarps) {
    if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_inc<Config::kConsumerRegisters>();
    run_consumer_warp(params, smem, split_k, warp);
  } else {
    if constexpr (Config::kConsumerRegisters > 0) setmaxnreg_dec<Config::kProducerRegisters>();
    const int role = warp - Config::kConsumerWarps;
    if (role == 0) {
      run_producer_warp<Config, true, Config::kFused>(params, smem);
    } else if constexpr (Config::kFused) {
      run_converter_warp(params, smem, role - 1);
    } else if constexpr (Config::kGathered) {
      if (role <= kGatherWarps) {
        run_gather_warp(params, smem, role - 1);
      } else {
        run_fence_warp(params, smem);
      }
    } else if (role == 1) {
      run_producer_warp<Config, false, true>(params, smem);
    }
    split_k.wait_for_buffers(false);
  }
}
