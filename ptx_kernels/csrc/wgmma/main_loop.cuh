// The consumers' loop over K. Weights are the MMA's rows, and tokens its columns.
#pragma once

#include "dequantize/fragments.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"
#include "wgmma/scheduler.cuh"

namespace wgmma {

// One consumer warp's main loop. Warpgroups that split K take the stages in turn.
template <typename Config>
class MainLoop {
 public:
  using Accumulators = typename Config::Accumulators;

  DEVICE MainLoop(const typename Config::Params& params, Smem<Config> smem, uint32_t k_warpgroup)
      : smem_(smem),
        shift_(shift_of(params.powers_of_two)),
        stages_(params.stages),
        k_warpgroup_(k_warpgroup),
        lane_(opaque(lane_index())),
        pipeline_{k_warpgroup} {}

  template <typename Weights>
  DEVICE void run(Accumulators& acc, const Work& work, Weights weights) {
    if constexpr (Config::kUsesWgmma) {
      // Without this, the compiler would zero the accumulators anew in the loop of each width.
      if constexpr (kNarrows) pin_registers(acc);
      run_narrowest(acc, work, weights);
    } else {
      run_mma_sync(acc, work, weights);
    }
  }

  // Passes over stages that only the other warpgroups use.
  DEVICE void skip(int stages) {
#pragma unroll 1
    for (; Config::kOverlaps && stages > 0; --stages, pipeline_.advance(stages_)) {
      // An arrival before this would count towards the stage's previous use.
      mbarrier_wait(smem_.full(pipeline_.stage), pipeline_.phase);
      __syncwarp();
      mbarrier_arrive_as_warp(smem_.empty(pipeline_.stage), lane_);
    }
  }

  // Call this after the last tile. Its condition is never true, but the compiler cannot know that.
  //
  // ptxas takes fragments that are in flight at the end of a loop to be live everywhere before it.
  // If each width had its own, they would not fit, and it would serialize the MMAs. A use that all
  // the loops reach makes them share their registers.
  DEVICE void join_fragments() const {
    if (kNarrows && stages_ == 0) {
#pragma unroll
      for (int index = 0; index < kInFlight * kPerGroup; ++index) {
        const Fragment& four = fragments_[index / kPerGroup][index % kPerGroup];
        st_shared_v4(smem_.stage(0) + index * 16, {four[0], four[1], four[2], four[3]});
      }
    }
  }

 private:
  // The gate's arithmetic makes ptxas put the shifts on the wrong pipe.
  static DEVICE auto shift_of(const uint32_t* powers_of_two) {
    if constexpr (Config::kGated) {
      return Multiplies{powers_of_two};
    } else {
      return Shifts{};
    }
  }

  static constexpr bool kNarrows = Config::kNarrowestMma < Config::kBlockM;
  static constexpr int kWidthStep = Config::kWidthStep;
  static_assert(!kNarrows || Config::kBlockM % kWidthStep == 0);
  static constexpr int kPerGroup = Config::kMmasPerGroup, kInFlight = Config::kGroupsInFlight;

  // Each width of MMA has a loop of its own. A tile runs the narrowest that covers its tokens.
  template <int kLeast = Config::kNarrowestMma, int kMost = Config::kBlockM, typename Weights>
  DEVICE void run_narrowest(Accumulators& acc, const Work& work, Weights& weights) {
    constexpr int kMiddle = (kLeast + kMost) / 2 / kWidthStep * kWidthStep;
    if constexpr (kLeast == kMost) {
      run_wgmma<kMost>(acc, work, weights);
    } else if (work.panels * kPanelTokens <= kMiddle) {
      run_narrowest<kLeast, kMiddle>(acc, work, weights);
    } else {
      run_narrowest<kMiddle + kWidthStep, kMost>(acc, work, weights);
    }
  }

  // The latest groups of MMAs run while the weights of the next are dequantized.
  template <int kWidth, typename Weights>
  DEVICE void run_wgmma(Accumulators& acc, const Work& work, Weights& weights) {
    constexpr int kGroups = Config::kMmasPerStage / kPerGroup;
    static_assert(kGroups % kInFlight == 0);
    const uint32_t first_descriptor = descriptor_start(smem_.stage(0) + Stage<Config>::kA);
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
        if (group == kInFlight - 1 && previous_empty) hand_over_after_wgmma(previous_empty, lane_);
#pragma unroll
        for (int index = 0; index < kPerGroup; ++index) {
          Fragment& fragment = fragments_[group % kInFlight][index];
          weights.dequantize(fragment, group * kPerGroup + index, shift_);
          pin_registers(fragment);
        }
        issue_group<kWidth>(acc, group, descriptor);
      }
#if __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ == 2
      // This ptxas runs out of registers in spite of `join_fragments`, and would wait after every
      // MMA. It has enough if no MMA is in flight at the end of a loop.
      if constexpr (kNarrows) wgmma_wait<0>();
#endif
      previous_empty = smem_.empty(pipeline_.stage);
      pipeline_.advance(stages_, Config::kKWarpgroups);
    }
    wgmma_wait<0>();
    if (previous_empty) hand_over_after_wgmma(previous_empty, lane_);
    pin_registers(acc);
  }

  template <int kWidth>
  DEVICE void issue_group(Accumulators& acc, int group, uint32_t descriptor) const {
    wgmma_fence();
#pragma unroll
    for (int index = 0; index < kPerGroup; ++index) {
      const int mma = group * kPerGroup + index;
      const int offset = mma / 4 * Stage<Config>::kATileBytes + mma % 4 * 32;
      Wgmma<kWidth>::template run<Config::kMmaFormat>(
          acc, fragments_[group % kInFlight][index],
          swizzled_tile_descriptor(descriptor) + offset / 16);
    }
    wgmma_commit();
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
      hand_over(smem_.empty(pipeline_.stage), lane_);
#pragma unroll
      for (int mma = 0; mma < Config::kMmasPerStage; ++mma) {
        Fragment fragment;
        weights.dequantize(fragment, mma, shift_);
#pragma unroll
        for (int panel = 0; panel < Config::kPanels; ++panel) {
          mma_sync<Config::kMmaFormat>(acc + panel * 4, fragment,
                                       tokens[mma / 2][panel] + mma % 2 * 2);
        }
      }
    }
  }

  const Smem<Config> smem_;
  const decltype(shift_of(nullptr)) shift_;
  const uint32_t stages_, k_warpgroup_, lane_;
  PipelineState pipeline_;
  Fragment fragments_[kInFlight][kPerGroup] = {};
};

}  // namespace wgmma
