// Split-K among the warpgroups of a CTA and the CTAs of a cluster. Each CTA has just one tile.
//
// Two warpgroups first swap halves of their panels through smem. A warp's panels then fall into up
// to four runs, which the CTAs of the cluster own in turn. The same warp of every other CTA sends
// its run to the owner, which adds the parts in the order of the CTAs. So the bits never vary, and
// do not depend on a token's row, which in an MoE layer follows from atomics.
#pragma once

#include "epilogue/store.cuh"
#include "wgmma/overlap.cuh"
#include "wgmma/scheduler.cuh"

namespace wgmma {

// One cluster barrier says that every CTA's buffer may be written. A buffer of its own is free from
// the start, so every warp arrives then. A large one lies over the stages, and is free only after
// the main loop.
//
// In a launch with no cluster, ptxas makes that barrier a __syncthreads, which all warps would have
// to reach at the same instruction. So a lone CTA uses a named barrier.
template <typename Config>
class SplitK {
 public:
  DEVICE SplitK(const typename Config::Params& params, Smem<Config> smem)
      : params_(params), smem_(smem) {}

  static DEVICE bool is_split() {
    if constexpr (Config::kQuantizesOut) return false;  // That needs the staging buffer.
    return Config::kKWarpgroups > 1 || Config::kOverlaps || cluster_nctarank() > 1;
  }

  // Every warp calls this at the start, after any mbarrier.init of its own. Under compute-sanitizer
  // an arrival waits for all others, so none may be put off until after a loop.
  DEVICE void begin() const {
    if (cluster_nctarank() > 1 && !reuses_stages()) cluster_arrive_relaxed();
  }

  // Every warp must call this before it exits. `reduce_and_store` does so for a consumer.
  DEVICE void wait_for_buffers(bool is_consumer) const {
    if (cluster_nctarank() == 1) {
      if (Config::kKWarpgroups > 1 && is_consumer && reuses_stages()) {
        bar_sync<Config::kConsumerWarps * kWarpSize>(kConsumersBarrier);
      }
      return;
    }
    if (reuses_stages()) {
      fence_release_shared_cta();
      cluster_arrive_relaxed();
    }
    cluster_wait();
  }

  DEVICE void reduce_and_store(typename Config::Accumulators& acc, const Work& work,
                               const WarpEpilogue<Config>& epilogue) const {
    // Read afresh, so that nothing that follows from it holds a register through the main loop.
    const uint32_t thread = fresh_thread_index();
    const uint32_t lane = thread % kWarpSize, warp = uniform(thread / kWarpSize);
    const int first = Config::kKWarpgroups > 1 ? warp / Config::kRowWarps * kPanels : 0;
    const int panels = Config::kForm == Form::dense ? kPanels : work.panels - first;
    const ScalesInLanes<Config, kPanels> scales(epilogue, first);
    const uint32_t buffer = smem_.base + params_.buffer_offset + lane * 16;
    wait_for_buffers(true);
    if constexpr (Config::kKWarpgroups > 1) swap_halves(acc, buffer, warp);
    const bool has_all_of_k = Config::kOverlaps
                                  ? !is_in_overlap<Config>(warp)
                                  : Config::kKWarpgroups > 1 && cluster_nctarank() == 1;
    if (has_all_of_k) {
      return store_panels<kPanels>(acc, first, panels, epilogue, scales, lane);
    }
    // The warps of other CTAs that have the same rows have the same number here.
    const uint32_t number = Config::kOverlaps ? warp % kWarpgroupWarps : warp;
    exchange(acc, panels, buffer + kSwapBytes, number);
    add_and_store<0>(acc, first, panels, buffer + kSwapBytes, number, epilogue, scales, lane);
  }

 private:
  // What a warp has after the swap.
  static constexpr int kPanels = ceil_div(Config::kPanels, Config::kKWarpgroups);
  static constexpr int kPanelBytes = kWarpSize * 16, kWarpBytes = kPanels * kPanelBytes;
  static constexpr int kPanelRuns = Config::kSplitRuns;
  static constexpr int kRunPanels = ceil_div(kPanels, kPanelRuns),
                       kRunBytes = kRunPanels * kPanelBytes;
  // The buffer is [warp][panel][lane] for the swap, then [owned run][sender][panel][lane].
  static constexpr int kSwapBytes =
      (Config::kKWarpgroups > 1) * Config::kConsumerWarps * kWarpBytes;

  DEVICE bool reuses_stages() const { return params_.buffer_offset == Smem<Config>::kStagesAt; }

  // The first kPanels of `acc` become the sums of this warpgroup's half of the tile.
  static DEVICE void swap_halves(typename Config::Accumulators& acc, uint32_t buffer,
                                 uint32_t warp) {
    static_assert(Config::kKWarpgroups == 2 && Config::kRowWarpgroups == 1);
    const bool keeps_upper = warp >= Config::kRowWarps;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      float* lower = acc + panel * 4;
      const float* upper = kPanels + panel < Config::kPanels ? lower + kPanels * 4 : lower;
      float sent[4];
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        sent[index] = keeps_upper ? lower[index] : upper[index];
        lower[index] = keeps_upper ? upper[index] : lower[index];
      }
      st_shared_sums(buffer + (warp ^ Config::kRowWarps) * kWarpBytes + panel * kPanelBytes, sent);
    }
    bar_sync<2 * kWarpSize>(kFirstSwapBarrier + warp % Config::kRowWarps);
    add<kPanels>(acc, buffer + warp * kWarpBytes);
  }

  static DEVICE constexpr int panels_in(int run) {
    return run < kPanelRuns - 1 ? kRunPanels : kPanels - run * kRunPanels;
  }

  struct Home {
    uint32_t owner, slots;
  };

  DEVICE Home home_of(uint32_t inbox, uint32_t warp, int run) const {
    // The warps start at different owners, since one CTA cannot receive from all others at once.
    const uint32_t index = warp * kPanelRuns + (run + warp) % kPanelRuns,
                   owned = params_.split.divide(index);
    return {index - owned * params_.split.value,
            inbox + owned * (params_.split.value - 1) * kRunBytes};
  }

  // Sends the runs that other CTAs own, and waits for the parts of this CTA's.
  DEVICE void exchange(const float* acc, int panels, uint32_t inbox, uint32_t warp) const {
    const uint32_t rank = cluster_ctarank(), barrier = smem_.partials_full(warp);
    uint32_t owned_bytes = 0;
#pragma unroll
    for (int run = 0; run < kPanelRuns; ++run) {
      if (run * kRunPanels >= panels) break;
      const auto [owner, slots] = home_of(inbox, warp, run);
      if (owner == rank) {
        owned_bytes += panels_in(run) * kPanelBytes;
        continue;
      }
      // The owner keeps its own part in registers, and so has no slot for it.
      const uint32_t slot = mapa(slots + (rank - (rank > owner)) * kRunBytes, owner);
#pragma unroll
      for (int at = 0; at < kRunPanels; ++at) {
        if (at >= panels_in(run)) break;
        st_async_v4(slot + at * kPanelBytes, acc + (run * kRunPanels + at) * 4,
                    mapa(barrier, owner));
      }
    }
    if (owned_bytes == 0) return;
    const uint32_t senders = params_.split.value - 1;
    if (elect_one_sync()) mbarrier_arrive_expect_tx(barrier, owned_bytes * senders);
    __syncwarp();
    mbarrier_wait_cluster(barrier, 0);
  }

  template <int kRun>
  DEVICE void add_and_store(const float* acc, int first, int panels, uint32_t inbox, uint32_t warp,
                            const WarpEpilogue<Config>& epilogue,
                            const ScalesInLanes<Config, kPanels>& scales, uint32_t lane) const {
    constexpr int kFirst = kRun * kRunPanels, kCount = panels_in(kRun);
    if (kFirst >= panels) return;
    if (const auto [owner, slots] = home_of(inbox, warp, kRun); owner == cluster_ctarank()) {
      float sums[kCount * 4] = {};
      // The first two parts may be added in either order, which spares a branch before the loop.
      const uint32_t turn = max(owner, 1);
      uint32_t slot = 0;
#pragma unroll 1
      do {
        add<kCount>(sums, slots + slot * kRunBytes);
        if (++slot != turn) continue;
#pragma unroll
        for (int index = 0; index < kCount * 4; ++index) sums[index] += acc[kFirst * 4 + index];
      } while (slot < params_.split.value - 1);
      const auto scales_of = [&](int panel) { return scales.of_panel(panel); };
      epilogue.template store_several<kCount>(kFirst, sums, scales_of, lane, first);
    }
    if constexpr (kRun + 1 < kPanelRuns) {
      add_and_store<kRun + 1>(acc, first, panels, inbox, warp, epilogue, scales, lane);
    }
  }

  template <int kCount>
  static DEVICE void add(float* acc, uint32_t address) {
#pragma unroll
    for (int panel = 0; panel < kCount; ++panel) {
      add_shared_sums(acc + panel * 4, address + panel * kPanelBytes);
    }
  }

  const typename Config::Params& params_;
  const Smem<Config> smem_;
};

}  // namespace wgmma
