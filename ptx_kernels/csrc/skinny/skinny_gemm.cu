// Hopper's GEMM for up to 24 tokens a tile, built to keep every SM equally busy.
//
// A CTA takes one tile of 16 to 112 weight rows, in steps of 16, so nearly any N can be spread
// evenly. Its warps take turns along K. Each copies its own operands into smem with cp.async, and
// multiplies them with mma.sync. docs/hopper.md has a picture.
#include "skinny/main_loop.cuh"
#include "skinny/output.cuh"

using namespace skinny;

// ptx_kernels/skinny/launches.py sets the macros.
struct Options : ProblemOptions {
  static constexpr int kBlockM = BLOCK_M;
  static constexpr int kStrips = STRIPS;
  static constexpr int kStages = STAGES;
  static constexpr bool kWholeKBlocks = WHOLE_K_BLOCKS;  // K is a multiple of 128.
  static constexpr int kHeaderBytes = HEADER_BYTES, kWarpBytes = WARP_BYTES;
};

using Config = SkinnyConfig<Options>;
using Params = Config::Table;

extern "C" __global__ void __maxnreg__(REGISTERS)
    skinny_gemm(const __grid_constant__ Params table) {
  extern __shared__ __align__(128) uint8_t smem_buffer[];
  const Share cta{cluster_ctarank(), cluster_nctarank()};
  Tile tile;
  if (!find_single_tile<Config>(table, {clusterid(), nclusterid()}, tile)) return;
  const Record& record = table[tile.group];
  const uint32_t warp = warp_index(), warps = blockDim.x / kWarpSize;
  const uint32_t smem = smem_address(smem_buffer);
  const uint32_t ring = smem + Config::kHeaderBytes + warp * Config::kWarpBytes;
  Output<Config> output(record.group, tile, cta, smem);
  MainLoop<Config> loop(record, tile, {cta.index * warps + warp, cta.count * warps}, ring);
  // Prefetches are slow to issue, so they pay only in the narrowest tile.
  if constexpr (kPlacedEarly<Config> && Config::kStrips == 1) loop.prefetch();
  output.prepare();
  if constexpr (kPlacedEarly<Config>) pdl_wait_and_trigger();
  loop.start();
  output.load_scales();
  Config::Accumulators acc = {};
  loop.run(acc);
  output.store_sums(acc, ring);
  output.write();
}
