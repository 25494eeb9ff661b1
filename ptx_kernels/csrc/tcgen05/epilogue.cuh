// The four warps that take the accumulators out of tmem. Each thread has one tmem lane.
#pragma once

#include "ptx/pair.cuh"
#include "tcgen05/column_writer.cuh"
#include "tcgen05/row_writer.cuh"
#include "tcgen05/split_k.cuh"

namespace tcgen05 {

// A warp's lanes of one round's accumulators. With no K to multiply, they count as zeros.
template <typename Config>
class AccumulatorReader {
 public:
  DEVICE AccumulatorReader(Smem<Config> smem, Tmem<Config> tmem, uint32_t round, int warp,
                           const Tile& tile)
      : smem_(smem),
        tmem_{tmem.base + tmem_lane(warp * kWarpSize)},
        round_(round),
        was_multiplied_(tile.k_begin < tile.k_end) {}

  DEVICE int chunk_at(int turn) const { return tmem_.chunk_at(round_, turn); }

  DEVICE void wait() const {
    if (!was_multiplied_) return;
    mbarrier_wait(smem_.tmem_full(round_), smem_.tmem_phase(round_));
    tcgen05_fence_after_thread_sync();
  }

  // `acc` must come as zeros, and stays so if the tile had no K.
  DEVICE void load(int chunk, typename Config::Chunk& acc) const {
    if (!was_multiplied_) return;
    __syncwarp();
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      tcgen05_ld_32x32b(acc[which], tmem_.acc(round_, which) + chunk * Config::kChunkColumns);
    }
    tcgen05_wait_ld();
  }

  DEVICE void release() const {
    if (was_multiplied_) hand_over_tmem(Cta<Config>::in_leader(smem_.tmem_empty(round_)));
  }

 private:
  const Smem<Config> smem_;
  const Tmem<Config> tmem_;
  const uint32_t round_;
  const bool was_multiplied_;
};

// A chunk's factors are loaded a turn ahead, and the first chunk's during the main loop.
template <typename Config, typename Writer>
DEVICE void write_tile(const AccumulatorReader<Config>& reader, const Writer& writer) {
  const int chunks = writer.chunks_in_use();
  auto upcoming = writer.load_factors(reader.chunk_at(0));
  reader.wait();
#pragma unroll 1
  for (int turn = 0; turn < Config::kChunks; ++turn) {
    const int chunk = reader.chunk_at(turn);
    const auto factors = upcoming;
    if (turn + 1 < Config::kChunks && reader.chunk_at(turn + 1) < chunks) {
      upcoming = writer.load_factors(reader.chunk_at(turn + 1));
    }
    typename Config::Chunk acc = {};
    if (chunk < chunks) reader.load(chunk, acc);
    if (turn + 1 == Tmem<Config>::kChunksToDrain) reader.release();
    if (chunk < chunks) writer.write(chunk, factors, acc);
  }
}

// No round follows, so the accumulators are not released.
template <typename Config, typename Writer>
DEVICE void write_split_tile(const AccumulatorReader<Config>& reader, const Writer& writer,
                             const SplitK<Config>& split) {
  const int chunks = writer.chunks_in_use();
  auto upcoming = writer.load_factors(split.first_owned());
  reader.wait();
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    if (split.owns(chunk)) continue;
    typename Config::Chunk acc = {};
    reader.load(chunk, acc);
    split.send(chunk, acc);
  }
  split.wait(chunks);
#pragma unroll 1
  for (int chunk = split.first_owned(); chunk < chunks; chunk += split.ctas()) {
    const auto factors = upcoming;
    if (chunk + split.ctas() < chunks) upcoming = writer.load_factors(chunk + split.ctas());
    typename Config::Chunk acc = {};
    reader.load(chunk, acc);
    split.add_received(chunk, acc);
    writer.write(chunk, factors, acc);
  }
}

template <typename Config>
DEVICE auto writer_for(const typename Config::Record& record, const Tile& tile) {
  if constexpr (Config::kSwapAb) {
    return ColumnWriter<Config>(record, tile);
  } else {
    return RowWriter<Config>(record, tile);
  }
}

template <typename Config>
DEVICE void run_epilogue_warp(const typename Config::Table& table, Smem<Config> smem,
                              Tmem<Config> tmem, int warp) {
  auto scheduler = Cta<Config>::scheduler(table);
  uint32_t round = 0;
  for (Tile tile; scheduler.next(tile); round += tile.k_begin < tile.k_end) {
    const AccumulatorReader<Config> reader(smem, tmem, round, warp, tile);
    const auto writer = writer_for<Config>(table[tile.group], tile);
    if constexpr (Config::kSplitK) {
      return write_split_tile(reader, writer, SplitK<Config>(smem, warp));
    } else {
      write_tile(reader, writer);
    }
  }
}

}  // namespace tcgen05
