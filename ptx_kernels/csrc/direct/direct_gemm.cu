// The GEMM for up to 16 tokens a tile, built for a short path from launch to result.
//
// A CTA takes one tile, its warps take turns along K, and operands go from global memory straight
// to registers and on to mma.sync.
#include "direct/main_loop.cuh"
#include "direct/partial_sums.cuh"

using namespace direct;

// ptx_kernels/direct/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr int kBlockM = BLOCK_M;
  static constexpr int kCombs = COMBS;  // Sets of 32 weight rows, gate and up together.
  static constexpr int kWarps = WARPS;
  static constexpr int kCtasPerSm = CTAS_PER_SM;
  static constexpr bool kLoadsAhead = LOADS_AHEAD;       // Weights are double-buffered.
  static constexpr bool kWholeKBlocks = WHOLE_K_BLOCKS;  // K is a multiple of 128.
  static constexpr int kSmemBytes = SMEM_BYTES;
};

using Config = DirectConfig<Options>;
using Params = Config::Table;

// While the launch before still runs, brings into L2 what the first turn and the epilogue read.
DEVICE void prefetch(const Group& group, const Tile& tile, const TileRows<Config>& rows,
                     const MainLoop<Config>& loop, int warp) {
  constexpr int kWarpRows = Config::kCombs * kCombRows / Config::kWarps;
  const int row = warp * kWarpRows + lane_index();
  if (lane_index() < kWarpRows) {
    const GlobalAddress codes = rows.weights(row / kCombRows, row % kCombRows);
    codes.prefetch(min(uint32_t(group.k) / 2, Config::kTurnPieces * kPieceBytes));
  }
  loop.prefetch_weight_scales();
  if (warp == 0) {
    loop.prefetch_tokens(uint32_t(tile.first_column) / Config::kBlockN,
                         ceil_div(group.n, Config::kBlockN));
  } else if (warp == 1) {
    Epilogue<Config>::prefetch(group, tile, rows.column(0, lane_index()));
  }
}

// Adds up the warps' accumulators. A lane then has one column, and the warps share out the tokens.
DEVICE void write_output(const Group& group, const Tile& tile, const TileRows<Config>& rows,
                         const Config::Accumulators& acc, int warp) {
  using Finish = Epilogue<Config>;
  extern __shared__ float smem_buffer[];
  const int comb = warp % Config::kCombsPerMatrix, column = rows.column(comb, lane_index());
  const int tokens = tile.token_end - tile.first_token;
  Channel channels[Config::kMatrices];
#pragma unroll
  for (int which = 0; which < Config::kMatrices; ++which) {
    channels[which] = Finish::load_channel(group, tile, which, column);
  }
  int token = warp / Config::kCombsPerMatrix;
  float token_scale = Finish::load_token_scale(group, tile, tile.first_token + token);

  const PartialSums<Config> partials(smem_buffer);
  partials.store(warp, acc, tokens);
  __syncthreads();
  if (column >= group.n) return;
#pragma unroll 1
  while (token < tokens) {
    float values[2] = {};
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      const float sum = partials.total(token, comb + which * Config::kCombsPerMatrix);
      values[which] = Finish::affine(sum, token_scale, channels[which]);
    }
    store_float<Config::kOutFormat>(Finish::address(group, tile, tile.first_token + token, column),
                                    0, Finish::activated(group, values[0], values[1]));
    token += Config::kWarps / Config::kCombsPerMatrix;
    if constexpr (Config::kARowScales) {
      token_scale = Finish::load_token_scale(group, tile, tile.first_token + token);
    }
  }
}

extern "C" __global__ void __launch_bounds__(Config::kWarps* kWarpSize, Config::kCtasPerSm)
    direct_gemm(const __grid_constant__ Params table) {
  Tile tile;
  if (!find_single_tile<Config>(table, {blockIdx.x, gridDim.x}, tile)) return;
  const Record& record = table[tile.group];
  const Group& group = record.group;
  const TileRows<Config> rows(record, tile);
  const int warp = warp_index();
  const int pieces = tile.is_zero ? 0 : uint32_t(group.k) / kPieceK;
  MainLoop<Config> loop(rows, warp * kPieces + lane_index() % kPieces, pieces);
  if constexpr (kPlacedEarly<Config>) {
    if constexpr (Config::kLoadsAhead) prefetch(group, tile, rows, loop, warp);
    pdl_wait_and_trigger();
  }
  Config::Accumulators acc = {};
  loop.run(acc);
  write_output(group, tile, rows, acc, warp);
}
