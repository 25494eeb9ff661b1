// Split-K among the warpgroups of a CTA and the CTAs of a cluster. Each CTA has just one tile.
//
// Each of the n parts of K owns every n-th panel of the output. All send their partial sums to the
// owner's smem, and the owner adds them in the order of the parts, so the bits never vary.
#pragma once

#include "epilogue/warp.cuh"
#include "wgmma/scheduler.cuh"

namespace wgmma {

// One cluster barrier says that every CTA's buffer may be written. A buffer of its own is free from
// the start, so the barrier costs nothing. A large one lies over the stages, and is free only after
// the main loop.
//
// In a launch with no cluster, ptxas makes that barrier a __syncthreads, which all warps would have
// to reach at the same instruction. So a lone CTA uses a named barrier.
template <typename Config>
class SplitK {
 public:
  DEVICE SplitK(const typename Config::Params& params, Smem<Config> smem)
      : smem_(smem), buffer_offset_(params.buffer_offset) {}

  static DEVICE uint32_t parts() { return cluster_nctarank() * kKWarpgroups; }

  // Every warp calls this once the mbarriers are initialized.
  DEVICE void begin() const {
    if (cluster_nctarank() > 1 && !reuses_stages()) cluster_arrive_relaxed();
  }

  // Every warp must call this before it exits. The next two functions do so for a consumer.
  DEVICE void wait_for_buffers(bool is_consumer) const {
    if (cluster_nctarank() == 1) {
      if (kKWarpgroups > 1 && is_consumer && reuses_stages()) {
        bar_sync<Config::kConsumerWarps * kWarpSize>(kConsumersBarrier);
      }
      return;
    }
    // Producers could arrive at the start, but under compute-sanitizer that hangs.
    if (reuses_stages()) {
      fence_release_shared_cta();
      cluster_arrive_relaxed();
    }
    cluster_wait();
  }

  DEVICE void reduce_and_store(const typename Config::Accumulators& acc, const Work& work,
                               const WarpEpilogue<Config>& epilogue) const {
    const auto [lane, row_warp, k_warpgroup] = place();
    const uint32_t part = cluster_ctarank() * kKWarpgroups + k_warpgroup;
    const uint32_t slots = smem_.base + buffer_offset_ + row_warp * kWarpBytes + lane * 16;
    const uint32_t barriers = smem_.partials_full(row_warp / kWarpgroupWarps * kKWarpgroups);
    wait_for_buffers(true);
    const uint32_t owned = send(acc, work.panels, part, slots, barriers);

    arrive_and_wait(barriers, k_warpgroup, owned * (parts() - kKWarpgroups) * kWarpBytes);
    add_and_store(epilogue, owned, part, slots + k_warpgroup * parts() * kSlotBytes, lane);
  }

  // With two parts, a select finds the owned panel of each pair, so it can stay in registers.
  // Narrow stores need too many registers for that. The buffer is [pair][owning warpgroup][row
  // warp][lane].
  DEVICE void swap_and_store(const typename Config::Accumulators& acc, const Work& work,
                             const WarpEpilogue<Config>& epilogue) const {
    const auto [lane, row_warp, k_warpgroup] = place();
    constexpr int kPairs = ceil_div(Config::kPanels, 2), kPairBytes = kKWarpgroups * kSlotBytes;
    const uint32_t part = kKWarpgroups > 1 ? k_warpgroup : cluster_ctarank();
    const uint32_t slots = smem_.base + buffer_offset_ + row_warp * kWarpBytes + lane * 16;
    const uint32_t barriers = smem_.partials_full(row_warp / kWarpgroupWarps * kKWarpgroups);
    const uint32_t others =
        kKWarpgroups > 1 ? slots + (part ^ 1) * kSlotBytes : mapa(slots, part ^ 1);
    wait_for_buffers(true);
    float kept[kPairs][4];
    float2 scales[kPairs];
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const float *even = acc + pair * 8, *odd = pair * 2 + 1 < Config::kPanels ? even + 4 : even;
      float sent[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        kept[pair][index] = part ? odd[index] : even[index];
        sent[index] = part ? even[index] : odd[index];
      }
      if constexpr (kKWarpgroups > 1) {
        st_shared_sums(others + pair * kPairBytes, sent);
      } else {
        st_async_v4(others + pair * kPairBytes, sent, mapa(barriers, part ^ 1));
      }
      scales[pair] = epilogue.load_panel_scales(pair * 2 + part, lane);
    }
    arrive_and_wait(barriers, k_warpgroup, kKWarpgroups > 1 ? 0 : kPairs * kWarpBytes);
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      add_shared_sums(kept[pair], slots + k_warpgroup * kSlotBytes + pair * kPairBytes);
      epilogue.store(pair * 2 + part, kept[pair], scales[pair], lane);
    }
  }

 private:
  static constexpr int kKWarpgroups = Config::kKWarpgroups;
  // Tiles whose warpgroups split K store directly, so they use no other named barrier.
  static constexpr int kConsumersBarrier = 1;
  // The buffer is [owned panel][owning warpgroup][sending part][row warp][lane].
  static constexpr int kWarpBytes = kWarpSize * 16;
  static constexpr int kSlotBytes = Config::kRowWarps * kWarpBytes;

  struct Place {
    uint32_t lane, row_warp, k_warpgroup;
  };

  // Read afresh, so that nothing that follows from it holds a register through the main loop.
  static DEVICE Place place() {
    const uint32_t thread = fresh_thread_index(), warp = thread / kWarpSize;
    if constexpr (kKWarpgroups == 1) return {thread % kWarpSize, warp, 0};
    return {thread % kWarpSize, warp % Config::kRowWarps, warp / Config::kRowWarps};
  }

  DEVICE bool reuses_stages() const { return buffer_offset_ == Smem<Config>::kStagesAt; }

  // Says that this warp has sent its sums, and waits for those of its own panels.
  static DEVICE void arrive_and_wait(uint32_t barriers, uint32_t k_warpgroup,
                                     uint32_t remote_bytes) {
    const uint32_t own_barrier = barriers + k_warpgroup * kBarrierBytes;
    if (lane_index() == 0) mbarrier_expect_tx(own_barrier, remote_bytes);
    __syncwarp();
#pragma unroll
    for (int local = 0; local < kKWarpgroups; ++local) {
      mbarrier_arrive_as_warp(barriers + local * kBarrierBytes);
    }
    __syncwarp();
    mbarrier_wait_cluster(own_barrier, 0);
  }

  // Returns how many panels this part owns.
  static DEVICE uint32_t send(const typename Config::Accumulators& acc, uint32_t panels,
                              uint32_t part, uint32_t slots, uint32_t barriers) {
    uint32_t owner = 0, owned = 0, first_slot = slots + part * kSlotBytes;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if (panel >= panels) break;
      const uint32_t rank = owner / kKWarpgroups, local = panel % kKWarpgroups;
      const uint32_t address = first_slot + local * parts() * kSlotBytes;
      const float* four = acc + panel * 4;
      if (rank == cluster_ctarank()) {
        st_shared_sums(address, four);
      } else {
        st_async_v4(mapa(address, rank), four, mapa(barriers + local * kBarrierBytes, rank));
      }
      owned += owner == part;
      if (++owner == parts()) {
        owner = 0;
        first_slot += kKWarpgroups * parts() * kSlotBytes;
      }
    }
    return owned;
  }

  static DEVICE void add_and_store(const WarpEpilogue<Config>& epilogue, uint32_t owned,
                                   uint32_t part, uint32_t slots, uint32_t lane) {
    // Panels are taken several at a time, so that their latencies overlap.
    constexpr int kAtOnce = Config::kPanels > 8 ? 4 : Config::kPanels > 2 ? 2 : 1;
    const uint32_t panel_bytes = kKWarpgroups * parts() * kSlotBytes;
#pragma unroll 1
    for (uint32_t first = 0; first < owned; first += kAtOnce) {
      float sums[kAtOnce][4] = {};
      float2 scales[kAtOnce];
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        scales[at] = epilogue.load_panel_scales((first + at) * parts() + part, lane);
      }
#pragma unroll 2
      for (uint32_t sender = 0; sender < parts(); ++sender) {
#pragma unroll
        for (int at = 0; at < kAtOnce; ++at) {
          add_shared_sums(sums[at],
                          slots + min(first + at, owned - 1) * panel_bytes + sender * kSlotBytes);
        }
      }
      // A panel past the last has no token inside the tile, so nothing of it is stored.
#pragma unroll
      for (int at = 0; at < kAtOnce; ++at) {
        epilogue.store((first + at) * parts() + part, sums[at], scales[at], lane);
      }
    }
  }

  const Smem<Config> smem_;
  const uint32_t buffer_offset_;
};

}  // namespace wgmma
