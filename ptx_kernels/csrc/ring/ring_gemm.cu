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

template <int... kRowTile>
DEVICE Epilogues<Config> load_epilogues(const Config::Record& record, const Work& work) {
  // WarpEpilogue has no default constructor, so the indices unfold into a parameter pack.
  if constexpr (sizeof...(kRowTile) < Config::kWarpRowTiles) {
    return load_epilogues<kRowTile..., sizeof...(kRowTile)>(record, work);
  } else {
    const uint32_t row_warp = fresh_thread_index() / kWarpSize % Config::kRowWarps;
    return {WarpEpilogue<Config>(record.group, record.fp8_scales, work,
                                 row_warp * Config::kWarpRowTiles + kRowTile)...};
  }
}

// Holds what the epilogue needs of a Work in one register, with a field in each lane.
class ParkedWork {
 public:
  DEVICE ParkedWork(const Work& work) {
    const int fields[] = {work.batch,     work.matrix, work.first_column, work.first_token,
                          work.token_end, work.slot,   work.is_zero};
#pragma unroll
    for (int index = 0; index < 7; ++index) {
      if (fresh_thread_index() % kWarpSize == index) held_ = fields[index];
    }
  }

  DEVICE void restore(Work& work) const {
    const auto field = [&](int index) { return __shfl_sync(kAllLanes, held_, index); };
    work.batch = field(0), work.matrix = field(1), work.first_column = field(2);
    work.first_token = field(3), work.token_end = field(4);
    work.slot = field(5), work.is_zero = field(6);
    work.panels = ceil_div(work.token_end - work.first_token, kPanelTokens);
  }

 private:
  int held_ = 0;
};

DEVICE void run_tile(const Params& params, Work& work, uint32_t fp8_table, uint32_t ring) {
  const Config::Record& record = params.table[work.group];
  const uint32_t warp = fresh_thread_index() / kWarpSize, row_warp = warp % Config::kRowWarps;
  const uint32_t k_warp = Config::kKWarps > 1 ? warp / Config::kRowWarps : 0;
  const Epilogues<Config> early = load_epilogues(record, work);
  const ParkedWork parked(work);
  Config::Accumulators acc = {};
  run_main_loop<Config>(
      acc, record, work, ring,
      operands_for<Config>(work, record.group.k, row_warp, k_warp, early.of_row_tile, fp8_table));

  // Scales and biases that were loaded before the main loop cost no wait now, but cost registers.
  if constexpr (!Config::kHasSpareRegisters) parked.restore(work);
  const Epilogues<Config> epilogues =
      Config::kHasSpareRegisters ? early : load_epilogues(record, work);
  const TileWriter<Config> writer(params, work, epilogues);
  if constexpr (Config::kKWarps > 1) {
    writer.reduce_and_store(acc, ring);
  } else {
    writer.store(acc);
  }
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    ring_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) uint8_t smem_buffer[];
  const uint32_t fp8_table = smem_address(smem_buffer);
  const uint32_t ring = fp8_table + Config::kFp8 * kFp8TableBytes;
  // The main loop's first barrier publishes the table.
  if constexpr (Config::kFp8) fill_fp8_table(fp8_table, blockDim.x);
  pdl_wait_and_trigger();
  StreamKScheduler<Config> scheduler(params.stream_k, {params.table, {blockIdx.x, gridDim.x}});
  for (Work work; scheduler.next(work);) run_tile(params, work, fp8_table, ring);
}
