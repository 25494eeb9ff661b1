// Quantizes with one global scale per matrix, and writes the block scales straight into 128x4
// order, padding included.
//
// A band is the 128 rows of an atom. A run is its rows r, r + 32, r + 64 and r + 96, whose scales
// are 16 adjacent bytes. A CTA takes a tile of kTileRuns runs by kTileBlocks blocks of 16 values,
// and a thread takes one block from each row of a run. A line is a row of such tiles.
#include "common/group.cuh"
#include "quantize/params.cuh"
#include "quantize/rounding.cuh"

constexpr int kTileBlocks = TILE_BLOCKS;
constexpr int kTileRuns = TILE_RUNS;
constexpr int kRunRows = 4, kRowSpacing = kAtomRows / kRunRows;

// Where the global scale comes from.
enum class Scale { given, dynamic, shared };
constexpr Scale kScale = Scale::SCALE;

DEVICE float dynamic_scale_of(const Params& params, uint32_t matrix) {
  float amax = 0.0f;
  for (int part = lane_index(); part < params.parts; part += kWarpSize) {
    amax = fmaxf(amax, params.maxima[int64_t{matrix} * params.parts + part]);
  }
  return dynamic_global_scale(largest_in_warp(amax));
}

DEVICE float global_scale_of(const Params& params, uint32_t matrix, bool writes) {
  float& stored = params.global_scale[matrix * params.matrix_stride];
  if constexpr (kScale == Scale::given) return stored;
  const float scale =
      kScale == Scale::dynamic ? dynamic_scale_of(params, matrix) : params.input_scales.largest();
  if (writes) stored = scale;
  return scale;
}

// Transposes the 4x4 matrix of bytes that four adjacent lanes hold, a word each. A lane comes with
// one column's scales for four rows, and leaves with one row's scales for four columns.
DEVICE uint32_t transpose_bytes(uint32_t word) {
  word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), threadIdx.x & 1 ? 0x3715 : 0x6240);
  return __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), threadIdx.x & 2 ? 0x3276 : 0x5410);
}

extern "C" __global__ void __launch_bounds__(kTileBlocks* kTileRuns, 1)
    quantize_tiles(const __grid_constant__ Params params) {
  constexpr uint32_t kBandTiles = kRowSpacing / kTileRuns;
  const uint32_t row_blocks = uint32_t(params.k) / kBlockValues;
  const uint32_t across = ceil_div(row_blocks, kTileBlocks),
                 bands = ceil_div(params.rows, kAtomRows);
  // find_maxima.cu has just read x, and its end is likeliest to be in L2, so the tiles go
  // backwards.
  const uint32_t tile = kScale == Scale::dynamic ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const uint32_t line = tile / across, matrix = line / kBandTiles / bands;
  const uint32_t run = line % kBandTiles * kTileRuns + threadIdx.x / kTileBlocks;
  const uint32_t first_row = (line / kBandTiles - matrix * bands) * kAtomRows + run;
  const uint32_t column = (tile - line * across) * kTileBlocks + threadIdx.x % kTileBlocks;
  const auto is_inside = [&](int row) {
    return column < row_blocks && first_row + row * kRowSpacing < params.rows;
  };
  const int64_t first_block = (int64_t{matrix} * params.rows + first_row) * row_blocks + column;
  const uint64_t step = uint64_t{row_blocks} * kRowSpacing;
  GlobalAddress sources[kRunRows], destinations[kRunRows];
#pragma unroll
  for (int row = 0; row < kRunRows; ++row) {
    sources[row] = params.x + (first_block + row * step) * kBlockVectors;
    destinations[row] = params.data + (first_block + row * step);
  }
  if (kScale == Scale::shared && blockIdx.x == 0) params.input_scales.prefetch();
  pdl_wait_and_trigger();

  Vector vectors[kRunRows][kBlockVectors];
#pragma unroll
  for (int row = 0; row < kRunRows; ++row) {
    if (!is_inside(row)) continue;
#pragma unroll
    for (int at = 0; at < kBlockVectors; ++at) (sources[row] + at * 16).load(vectors[row][at]);
  }
  const float global_scale = global_scale_of(params, matrix, first_row == 0 && column == 0);

  uint32_t scales = 0;
#pragma unroll
  for (int row = 0; row < kRunRows; ++row) {
    if (!is_inside(row)) continue;
    const uint4* source = params.x + (first_block + row * step) * kBlockVectors;
    const Quantized block = quantize_block(vectors[row], source, global_scale);
    destinations[row].store(block.codes);
    scales |= block.scale << row * 8;
  }
  scales = transpose_bytes(scales);
  const uint32_t atoms_across = ceil_div(row_blocks, 4);
  if (column / 4 >= atoms_across) return;
  uint8_t* atom =
      params.scales + (int64_t{line / kBandTiles} * atoms_across + column / 4) * kAtomBytes;
  *reinterpret_cast<uint32_t*>(atom + offset_in_atom(run + column % 4 * kRowSpacing)) = scales;
}
