// Quantizes with a global scale per row, which is given or dynamic.
//
// A CTA takes one row, in chunks that fill its registers. It finds the row's amax first to last,
// and then quantizes last to first, so a row of one chunk is read only once. The CTAs of the rows
// that pad a matrix to whole atoms write zero scales.
#include "common/sf_layout.cuh"
#include "quantize/params.cuh"
#include "quantize/rounding.cuh"

constexpr int kMaxThreads = kWarpSize * kWarpSize;
constexpr int kThreadBlocks = THREAD_BLOCKS;
constexpr int kAtomColumns = kAtomK / kBlockValues;

// Every thread gets the result.
DEVICE float largest_in_cta(float value) {
  __shared__ float of_warp[kWarpSize];
  value = largest_in_warp(value);
  if (lane_index() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return largest_in_warp(lane_index() < blockDim.x / kWarpSize ? of_warp[lane_index()] : 0.0f);
}

// Gives each lane the bytes of four adjacent lanes, the lowest lane's in the lowest byte.
DEVICE uint32_t gather_bytes(uint32_t byte) {
  uint32_t word = byte << threadIdx.x % kAtomColumns * 8;
  word |= __shfl_xor_sync(kAllLanes, word, 1);
  return word | __shfl_xor_sync(kAllLanes, word, 2);
}

extern "C" __global__ void __launch_bounds__(kMaxThreads, 1)
    quantize_rows(const __grid_constant__ Params params) {
  const uint32_t padded_rows = round_up(params.rows, kAtomRows);
  const uint32_t matrix = blockIdx.x / padded_rows, row = blockIdx.x % padded_rows;
  const uint32_t row_blocks = uint32_t(params.k) / kBlockValues;
  const uint32_t atoms_across = ceil_div(row_blocks, kAtomColumns);
  uint8_t* first_atom = params.scales + int64_t{blockIdx.x / kAtomRows} * atoms_across * kAtomBytes;
  const auto scales_in = [&](uint32_t atom) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(first_atom + atom * kAtomBytes + offset_in_atom(row));
  };
  const int64_t first_block = (int64_t{matrix} * params.rows + row) * row_blocks;
  const uint4* x = params.x + first_block * kBlockVectors;
  pdl_wait_and_trigger();

  if (row >= params.rows) {
    for (uint32_t atom = threadIdx.x; atom < atoms_across; atom += blockDim.x) scales_in(atom) = 0;
    return;
  }

  Vector vectors[kThreadBlocks][kBlockVectors];
  const auto column_of = [&](int chunk, int held) {
    return (chunk * kThreadBlocks + held) * blockDim.x + threadIdx.x;
  };
  // A thread past the row's end repeats the last block, which leaves the amax as it is.
  const auto load_chunk = [&](int chunk) {
#pragma unroll
    for (int held = 0; held < kThreadBlocks; ++held) {
      const GlobalAddress block(x + min(column_of(chunk, held), row_blocks - 1) * kBlockVectors);
#pragma unroll
      for (int at = 0; at < kBlockVectors; ++at) (block + at * 16).load(vectors[held][at]);
    }
  };

  const int last_chunk = (row_blocks - 1) / (kThreadBlocks * blockDim.x);
  float& stored = params.global_scale[matrix * params.matrix_stride + row * params.row_stride];
  float global_scale;
  if constexpr (DYNAMIC_SCALE) {
    float amax = 0.0f;
    int chunk = 0;
#pragma unroll 1
    do {
      load_chunk(chunk);
#pragma unroll
      for (int held = 0; held < kThreadBlocks; ++held) {
        amax = fmaxf(amax, largest_finite_magnitude(vectors[held]));
      }
    } while (++chunk <= last_chunk);
    global_scale = dynamic_global_scale(largest_in_cta(amax));
    if (threadIdx.x == 0) stored = global_scale;
  } else {
    load_chunk(last_chunk);
    global_scale = stored;
  }

#pragma unroll 1
  for (int chunk = last_chunk; chunk >= 0; --chunk) {
#pragma unroll
    for (int held = 0; held < kThreadBlocks; ++held) {
      const uint32_t column = column_of(chunk, held);
      uint32_t scale = 0;
      if (column < row_blocks) {
        const Quantized block =
            quantize_block(vectors[held], x + column * kBlockVectors, global_scale);
        params.data[first_block + column] = block.codes;
        scale = block.scale;
      }
      const uint32_t scales = gather_bytes(scale);
      if (column % kAtomColumns == 0 && column < row_blocks) {
        scales_in(column / kAtomColumns) = scales;
      }
    }
    if (chunk > 0) load_chunk(chunk - 1);
  }
}
