// The consumers' loop over K. Weights are the MMA's rows, and tokens its columns.
#pragma once

#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "wgmma/scheduler.cuh"
#include "wgmma/weights.cuh"

// Below this many tokens the dequantization is the only limit, so a further branch would not pay.
constexpr int kNarrowestMma = 64;

// Issues one commit group, with the narrowest MMAs that cover `tokens`. The width is chosen for
// every group anew, because ptxas serializes the MMAs if each width has a loop or a stage of its
// own.
template <typename Config, int kFewestSteps = ceil_div(kNarrowestMma, Config::kMStep),
          int kMostSteps = Config::kBlockM / Config::kMStep>
DEVICE void issue_group(typename Config::Accumulators& acc,
                        const Fragment (&fragments)[Config::kMmasPerGroup], uint32_t descriptor,
                        int first_mma, uint32_t tokens) {
  constexpr int kMiddle = (kFewestSteps + kMostSteps) / 2;
  if constexpr (kFewestSteps >= kMostSteps) {
    wgmma_fence();
#pragma unroll
    for (int index = 0; index < Config::kMmasPerGroup; ++index) {
      const int mma = first_mma + index;
      const int offset = mma / 4 * Stage<Config>::kATileBytes + mma % 4 * 32;
      Wgmma<kMostSteps * Config::kMStep>::template run<Config::kMmaFormat>(
          acc, fragments[index], swizzled_tile_descriptor(descriptor + offset / 16));
    }
    wgmma_commit();
  } else if (tokens <= kMiddle * Config::kMStep) {
    issue_group<Config, kFewestSteps, kMiddle>(acc, fragments, descriptor, first_mma, tokens);
  } else {
    issue_group<Config, kMiddle + 1, kMostSteps>(acc, fragments, descriptor, first_mma, tokens);
  }
}

// A consumer warp's way through the stages. Warpgroups that split K take the stages in turn.
template <typename Config>
class MainLoop {
 public:
  using Accumulators = typename Config::Accumulators;

  DEVICE MainLoop(Smem<Config> smem, uint32_t stages, uint32_t k_warpgroup)
      : smem_(smem),
        stages_(stages),
        k_warpgroup_(k_warpgroup),
        lane_(opaque(lane_index())),
        pipeline_{k_warpgroup} {}

  template <typename Weights>
  DEVICE void run(Accumulators& acc, const Work& work, Weights weights) {
    if constexpr (Config::kUsesWgmma) {
      run_wgmma(acc, work, weights);
    } else {
      run_mma_sync(acc, work, weights);
    }
  }

 private:
  // The latest groups of MMAs run while the weights of the next are dequantized.
  template <typename Weights>
  DEVICE void run_wgmma(Accumulators& acc, const Work& work, Weights& weights) {
    constexpr int kPerGroup = Config::kMmasPerGroup, kGroups = Config::kMmasPerStage / kPerGroup;
    constexpr int kInFlight = Config::kGroupsInFlight;
    static_assert(kGroups % kInFlight == 0);
    const uint32_t first_descriptor = descriptor_start(smem_.stage(0) + Stage<Config>::kA);
    Fragment fragments[kInFlight][kPerGroup];
    uint32_t previous_empty = 0;
#pragma unroll 1
    for (int k_block = work.k_begin + k_warpgroup_; k_block < work.k_end;
         k_block += Config::kKWarpgroups) {
      mbarrier_wait(smem_.full(pipeline_.stage), pipeline_.phase);
      const uint32_t descriptor = first_descriptor + pipeline_.stage * (Stage<Config>::kBytes / 16);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        weights.load(smem_.stage(pipeline_.stage), k_block, group * kPerGroup);
        // This frees the fragments of the oldest group.
        wgmma_wait<kInFlight - 1>();
        if (group == kInFlight - 1 && previous_empty) {
          mbarrier_arrive_as_warp(previous_empty, lane_);
        }
#pragma unroll
        for (int index = 0; index < kPerGroup; ++index) {
          Fragment& fragment = fragments[group % kInFlight][index];
          weights.dequantize(fragment, group * kPerGroup + index);
#pragma unroll
          for (uint32_t& value : fragment) pin_register(value);
        }
        issue_group<Config>(acc, fragments[group % kInFlight], descriptor, group * kPerGroup,
                            work.panels * kPanelTokens);
      }
      previous_empty = smem_.empty(pipeline_.stage);
      pipeline_.advance(stages_, Config::kKWarpgroups);
    }
    wgmma_wait<0>();
    if (previous_empty) mbarrier_arrive_as_warp(previous_empty, lane_);
#pragma unroll
    for (float& value : acc) pin_register(value);
  }

  template <typename Weights>
  DEVICE void run_mma_sync(Accumulators& acc, const Work& work, Weights& weights) {
    static_assert(Config::kKWarpgroups == 1 && Config::kPermuted);
    const uint32_t chunk_at =
        swizzled_offset<kTokenRowBytes>(lane_ % kPanelTokens, lane_ / kPanelTokens);
#pragma unroll 1
    for (int k_block = work.k_begin; k_block < work.k_end; ++k_block, pipeline_.advance(stages_)) {
      mbarrier_wait(smem_.full(pipeline_.stage), pipeline_.phase);
      const uint32_t stage = smem_.stage(pipeline_.stage);
      weights.load(stage, k_block, 0);
      uint32_t tokens[4][Config::kPanels][4];
#pragma unroll
      for (int index = 0; index < 4 * Config::kPanels; ++index) {
        const int word = index / Config::kPanels, panel = index % Config::kPanels;
        const uint32_t rows = Stage<Config>::kA + word / 2 * Stage<Config>::kATileBytes +
                              panel * kPanelTokens * kTokenRowBytes;
        ldmatrix_x4(tokens[word][panel], stage + rows + (chunk_at ^ word % 2 * 64));
      }
      __syncwarp();
      mbarrier_arrive_as_warp(smem_.empty(pipeline_.stage), lane_);
#pragma unroll
      for (int mma = 0; mma < Config::kMmasPerStage; ++mma) {
        Fragment fragment;
        weights.dequantize(fragment, mma);
#pragma unroll
        for (int panel = 0; panel < Config::kPanels; ++panel) {
          mma_sync<Config::kMmaFormat>(acc + panel * 4, fragment,
                                       tokens[mma / 2][panel] + mma % 2 * 2);
        }
      }
    }
  }

  const Smem<Config> smem_;
  const uint32_t stages_, k_warpgroup_, lane_;
  PipelineState pipeline_;
};
