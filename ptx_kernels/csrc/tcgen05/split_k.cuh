// Split-K among the CTAs of a cluster. Such a cluster computes one tile only.
//
// The warps' chunks are dealt out to the CTAs in turn. The others push their partial sums into the
// owner's smem, and the owner adds them in the order of their ranks, so the bits never vary.
#pragma once

#include "ptx/shared.cuh"
#include "tcgen05/layout.cuh"

namespace tcgen05 {

// One epilogue warp's side of the exchange.
template <typename Config>
class SplitK {
 public:
  using Chunk = typename Config::Chunk;

  DEVICE SplitK(Smem<Config> smem, int warp) : smem_(smem), warp_(warp) {}

  static DEVICE uint32_t ctas() { return cluster_nctarank(); }

  // The CTA owns this chunk, and from there one in every ctas().
  DEVICE int first_owned() const { return (cluster_ctarank() + ctas() - owner_of(0)) % ctas(); }

  DEVICE bool owns(int chunk) const { return owner_of(chunk) == cluster_ctarank(); }

  DEVICE void send(int chunk, const Chunk& acc) const {
    const uint32_t owner = owner_of(chunk);
    const uint32_t sender = cluster_ctarank() - (cluster_ctarank() > owner);
    const uint32_t first = mapa(slot(chunk, sender), owner);
    const uint32_t barrier = mapa(smem_.partials_full(warp_), owner);
#pragma unroll
    for (int at = 0; at < kVectors; ++at) {
      st_async_v4(first + at * kWarpBytes, &acc[at / kRowVectors][at % kRowVectors * 4], barrier);
    }
  }

  // Waits for the other CTAs' partial sums of every chunk below `chunks` that this CTA owns.
  DEVICE void wait(int chunks) const {
    const uint32_t owned = ceil_div(max(chunks - first_owned(), 0), ctas());
    if (lane_index() == 0) {
      mbarrier_arrive_expect_tx(smem_.partials_full(warp_),
                                owned * (ctas() - 1) * smem_.kSlotBytes);
    }
    __syncwarp();
    mbarrier_wait_cluster(smem_.partials_full(warp_), 0);
  }

  // `acc` comes as this CTA's own part. It is added at its rank like any other, or else a token's
  // bits would depend on which CTA owns its chunk, and so on its row.
  DEVICE void add_received(int chunk, Chunk& acc) const {
    Chunk sums = {};
#pragma unroll 1
    for (uint32_t rank = 0; rank < ctas(); ++rank) {
      const bool is_own = rank == cluster_ctarank();
      const uint32_t first = slot(chunk, rank - (rank > cluster_ctarank()));
#pragma unroll
      for (int at = 0; at < kVectors; ++at) {
        uint32_t four[4];
        if (!is_own) ld_shared_v4(four, first + at * kWarpBytes);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const int which = at / kRowVectors, column = at % kRowVectors * 4 + index;
          sums[which][column] += is_own ? acc[which][column] : __uint_as_float(four[index]);
        }
      }
    }
#pragma unroll
    for (int at = 0; at < Config::kMatrices * Config::kChunkColumns; ++at) {
      const int which = at / Config::kChunkColumns, column = at % Config::kChunkColumns;
      acc[which][column] = sums[which][column];
    }
  }

 private:
  // A slot is [vector][lane], and a vector is four columns of one matrix.
  static constexpr int kRowVectors = Config::kChunkColumns / 4;
  static constexpr int kVectors = Config::kMatrices * kRowVectors;
  static constexpr int kWarpBytes = kWarpSize * 16;

  DEVICE uint32_t place_in_deal(int chunk) const { return warp_ * Config::kChunks + chunk; }

  DEVICE uint32_t owner_of(int chunk) const { return place_in_deal(chunk) % ctas(); }

  // `sender` counts the CTAs other than the owner.
  DEVICE uint32_t slot(int chunk, uint32_t sender) const {
    return smem_.slot(place_in_deal(chunk) / ctas() * (ctas() - 1) + sender) + lane_index() * 16;
  }

  const Smem<Config> smem_;
  const int warp_;
};

}  // namespace tcgen05
