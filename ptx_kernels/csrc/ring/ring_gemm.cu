// The NVFP4 GEMM on mma.sync, in every form, for GPUs that have neither wgmma nor tcgen05.
//
// cp.async fills a ring of stages in smem. Weights are the MMA's rows and tokens its columns. The
// warps share out a tile's weight rows, and in small tiles its K too. docs/ring.md has a picture.
#include "ptx/control.cuh"
#include "ring/main_loop.cuh"
#include "ring/store.cuh"

using namespace ring;

// ptx_kernels/ring/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr Format kMmaFormat = Format::MMA_FORMAT;
  static constexpr int kBlockM = BLOCK_M, kBlockK = BLOCK_K;
  // The numbers of tokens that have a main loop: from this one up to kBlockM, in these steps.
  static constexpr int kNarrowestWidth = NARROWEST_WIDTH, kWidthStep = WIDTH_STEP;
  static constexpr int kRowWarps = ROW_WARPS;           // Warps with weight rows of their own.
  static constexpr int kKWarps = K_WARPS;               // Warps that split the K of the same rows.
  static constexpr int kWarpRowTiles = WARP_ROW_TILES;  // A warp's rows, in units of 16.
  static constexpr int kCtasPerSm = CTAS_PER_SM;
  static constexpr int kStages = STAGES, kStageBytes = STAGE_BYTES;
  static constexpr int kSfbAtomRows = SFB_ATOM_ROWS;  // Rows of atoms that a tile can span.

  static constexpr bool kGathered = GATHERED;
  static constexpr bool kWholeAtoms = WHOLE_ATOMS;  // K is a multiple of 64.
  // Output rows are whole 16 bytes of 16-bit values.
  static constexpr bool kWideStores = WIDE_STORES;
  static constexpr bool kCanStream = CAN_STREAM;
};

using Config = RingConfig<Options>;
using Params = Config::Params;

// A template, so that only the chosen class is compiled.
template <typename Config, typename... Arguments>
DEVICE auto operands_for(const Arguments&... arguments) {
  if constexpr (Config::kBlockScaled) {
    return BlockScaled<Config>(arguments...);
  } else if constexpr (Config::kFp8) {
    return Fp8<Config>(arguments...);
  } else {
    return HalfPrecision<Config>(arguments...);
  }
}

// Unfolds the indices of a warp's row tiles into a parameter pack, since each needs an epilogue.
template <int... kRowTile>
DEVICE void run_tile(const Params& params, const Work& work, uint32_t fp8_table, uint32_t ring) {
  if constexpr (sizeof...(kRowTile) < Config::kWarpRowTiles) {
    run_tile<kRowTile..., sizeof...(kRowTile)>(params, work, fp8_table, ring);
  } else {
    const Config::Record& record = params.table[work.group];
    const uint32_t warp = fresh_thread_index() / kWarpSize;
    const uint32_t row_warp = warp % Config::kRowWarps,
                   k_warp = Config::kKWarps > 1 ? warp / Config::kRowWarps : 0;
    const auto load_epilogues = [&] {
      return Epilogues<Config>{WarpEpilogue<Config>(
          record.group, record.fp8_scales, work, row_warp * Config::kWarpRowTiles + kRowTile)...};
    };
    Config::Accumulators acc = {};
    const Epilogues<Config> early = load_epilogues();
    run_main_loop<Config>(
        acc, record, work, ring,
        operands_for<Config>(work, record.group.k, row_warp, k_warp, early.of_row_tile, fp8_table));
    // Loading scales and biases before the main loop hides their latency, but costs registers.
    constexpr bool kHasRegisters = sizeof(acc) / 4 <= 96 / Config::kCtasPerSm;
    const Epilogues<Config> epilogues = kHasRegisters ? early : load_epilogues();
    const TileWriter<Config> writer(params, work, epilogues);
    if constexpr (Config::kKWarps > 1) {
      writer.reduce_and_store(acc, ring);
    } else {
      writer.store(acc);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    ring_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t smem_buffer[];
  const uint32_t fp8_table = smem_address(smem_buffer);
  const uint32_t ring = fp8_table + Config::kFp8 * kFp8TableBytes;
  // The main loop's first barrier publishes the table.
  if constexpr (Config::kFp8) fill_fp8_table(fp8_table);
  pdl_wait_and_trigger();
  StreamKScheduler<Config> scheduler(params, {blockIdx.x, gridDim.x});
  for (Work work; scheduler.next(work);) run_tile(params, work, fp8_table, ring);
}
