// Adds up the warps' accumulators in a fixed order, and writes the tile.
//
// In a cluster of two, the second CTA sends its sums to the first.
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/shared.cuh"
#include "skinny/config.cuh"

namespace skinny {

template <typename Config>
class Output {
 public:
  DEVICE Output(const Group& group, const Tile& tile, Share cta, uint32_t smem)
      : group_(group), tile_(tile), cta_(cta), smem_(smem) {}

  // Every thread calls this at the start.
  DEVICE void prepare() const {
    if (cta_.count == 1) return;
    if (threadIdx.x == 0) mbarrier_init_array<1>(smem_ + kBarrierAt, 1);
    // mbarrier.init runs on the uniform datapath, so racecheck takes it for the whole warp's write.
    __syncwarp();
    if (threadIdx.x == 0) {
      mbarrier_arrive_expect_tx(smem_ + kBarrierAt, tokens() * Config::kWeightRows * 4);
    }
    __syncwarp();
    cluster_arrive_relaxed();
  }

  // Call this before the main loop, which then hides the latency.
  DEVICE void load_scales() {
    token_scale_ = Finish::load_token_scale(group_, tile_, tile_.first_token + threadIdx.x);
    channel_ = load_channel(threadIdx.x);
  }

  // A warp's ring becomes [token][row] of its sums. Gate's rows come before up's.
  DEVICE void store_sums(const typename Config::Accumulators& acc, uint32_t ring) const {
    const uint32_t first = ring + lane_index() % 4 * 2 * kPitch + lane_index() / 4 * 4;
#pragma unroll
    for (int index = 0; index < Config::kPanels * 2; ++index) {
      const int token = index / 2 * kPanelTokens + index % 2;
      if (token >= tokens()) break;
#pragma unroll
      for (int at = 0; at < Config::kStrips * 2; ++at) {
        const int strip = at / 2, half = at % 2;
        const int row =
            Config::kGated ? half * Config::kBlockN + strip * kSectorRows : at * kSectorRows;
        st_shared_u32(first + token * kPitch + row * 4,
                      __float_as_uint(acc[strip][index / 2][half * 2 + index % 2]));
      }
    }
  }

  // A thread takes four adjacent positions of one token at a time.
  DEVICE void write() const {
    store_scales();
    __syncthreads();
    if (cta_.count > 1) cluster_wait();
#pragma unroll 1
    for (uint32_t at = threadIdx.x * 4; at < tokens() * Config::kBlockN; at += blockDim.x * 4) {
      const uint32_t token = at / Config::kBlockN, position = at % Config::kBlockN;
      const uint32_t offset = token * kPitch + position * 4;
      Sums sums = {};
#pragma unroll 4
      for (uint32_t warp = 0; warp < blockDim.x / kWarpSize; ++warp) {
        add(sums, smem_ + warp * Config::kWarpBytes + kRingsAt + offset);
      }
      if (cta_.count == 1 || exchange(sums, offset)) finish(sums, token, position);
    }
  }

 private:
  // In smem: the channels, the tokens' scales, the barrier, the warps' rings, and last the inbox
  // for the other CTA's sums.
  static constexpr int kChannelsAt = 0, kTokenScalesAt = Config::kWeightRows * 8;
  static constexpr int kBarrierAt = kTokenScalesAt + Config::kBlockM * 4;
  static constexpr int kRingsAt = round_up(kBarrierAt + kBarrierBytes, 128);
  static_assert(kRingsAt == Config::kHeaderBytes);
  // The bytes of one token's sums, padded to spread a warp's stores over the banks.
  static constexpr int kPitch = (Config::kWeightRows + 4) * 4;
  static_assert(Config::kBlockM * kPitch <= Config::kWarpBytes);

  using Finish = Epilogue<Config>;
  using Sums = float[Config::kMatrices][4];

  DEVICE uint32_t tokens() const { return tile_.token_end - tile_.first_token; }
  DEVICE int column_of(uint32_t position) const { return row_at(tile_.first_column + position); }

  DEVICE Channel load_channel(uint32_t row) const {
    if (row >= Config::kWeightRows) return {};
    const bool is_up = Config::kGated && row >= Config::kBlockN;
    return Finish::load_channel(group_, tile_, is_up, column_of(row - is_up * Config::kBlockN));
  }

  DEVICE void store_scales() const {
    if (Config::kScalesTokens && threadIdx.x < Config::kBlockM) {
      st_shared_u32(smem_ + kTokenScalesAt + threadIdx.x * 4, __float_as_uint(token_scale_));
    }
    // A CTA has at least four warps.
    static_assert(Config::kWeightRows <= 4 * kWarpSize);
    if (threadIdx.x < Config::kWeightRows) {
      st_shared_v2(smem_ + kChannelsAt + threadIdx.x * 8, __float_as_uint(channel_.scale),
                   __float_as_uint(channel_.bias));
    }
  }

  static DEVICE void add(Sums& sums, uint32_t address) {
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      add_shared_sums(sums[which], address + which * Config::kBlockN * 4);
    }
  }

  // True in the CTA that then has the whole sums.
  DEVICE bool exchange(Sums& sums, uint32_t offset) const {
    const uint32_t inbox = smem_ + kRingsAt + blockDim.x / kWarpSize * Config::kWarpBytes + offset;
    if (cta_.index == 0) {
      mbarrier_wait_cluster(smem_ + kBarrierAt, 0);
      add(sums, inbox);
      return true;
    }
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      st_async_v4(mapa(inbox + which * Config::kBlockN * 4, 0), sums[which],
                  mapa(smem_ + kBarrierAt, 0));
    }
    return false;
  }

  DEVICE void finish(const Sums& sums, uint32_t token, uint32_t position) const {
    const float token_scale =
        Config::kScalesTokens ? __uint_as_float(ld_shared_u32(smem_ + kTokenScalesAt + token * 4))
                              : 1.0f;
    float values[4][2] = {};
#pragma unroll
    for (int at = 0; at < 4 * Config::kMatrices; ++at) {
      const int which = at / 4, index = at % 4;
      uint32_t channel[2];
      ld_shared_v2(channel, smem_ + kChannelsAt + (which * Config::kBlockN + position + index) * 8);
      values[index][which] =
          Finish::affine(sums[which][index], token_scale,
                         {__uint_as_float(channel[0]), __uint_as_float(channel[1])});
    }
    const int first = column_of(position);
    uint8_t* out = Finish::address(group_, tile_, tile_.first_token + token, first);
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float value = Finish::activated(group_, values[index][0], values[index][1]);
      if (first + row_at(index) < group_.n)
        store_float<Config::kOutFormat>(out, row_at(index), value);
    }
  }

  const Group& group_;
  const Tile& tile_;
  const Share cta_;
  const uint32_t smem_;
  float token_scale_;
  Channel channel_;
};

}  // namespace skinny
