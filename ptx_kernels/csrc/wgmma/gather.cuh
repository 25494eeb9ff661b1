// The warps that fill the stages with an expert's tokens, where the prepass holds each token once.
//
// Hopper's TMA cannot gather rows, so two warps copy them with cp.async. wgmma may read such copies
// only after a proxy fence. A third warp waits for them and fences, so that the two never stall.
#pragma once

#include "ptx/async_copy.cuh"
#include "wgmma/scheduler.cuh"

namespace wgmma {

constexpr int kGatherWarps = 2;
constexpr int kGatherThreads = kGatherWarps * kWarpSize;

// Thread 8r + c copies chunk c of token r in every panel.
template <typename Config>
class TokenGather {
 public:
  DEVICE TokenGather(const typename Config::Record& record, const Work& work, uint32_t thread)
      : tokens_(record.tokens), panels_(work.panels) {
    static_assert(kGatherThreads * 16 == kPanelBytes);
    const Group& group = record.group;
    const uint32_t row = thread / 8, chunk = thread % 8;
    const uint32_t row_bytes = round_up(group.k, 128) * kBytesOf<Config::kMmaFormat>;
    own_at_ = opaque(Stage<Config>::kA + swizzled_offset<kTokenRowBytes>(row, chunk));
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      // Rows past the tile's last repeat it, which spares each copy a predicate.
      const int token = min(work.first_token + panel * kPanelTokens + int(row), work.token_end - 1);
      sources_[panel] = group.source_of(token) * row_bytes + chunk * 16;
    }
  }

  DEVICE void load(uint32_t stage, uint32_t k_block) const {
    using Offsets = Stage<Config>;
    const uint8_t* block = tokens_ + k_block * Offsets::kATiles * kTokenRowBytes;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if (panel >= 8 && panel % 4 == 0 && panel >= panels_) break;
      const uint32_t destination = stage + own_at_ + panel * kPanelBytes;
      cp_async<0>(destination, block, sources_[panel]);
      if constexpr (Offsets::kATiles == 2) {
        cp_async<kTokenRowBytes>(destination + Offsets::kATileBytes, block, sources_[panel]);
      }
    }
  }

 private:
  static constexpr int kPanelBytes = kPanelTokens * kTokenRowBytes;

  const uint8_t* tokens_;
  const uint32_t panels_;
  uint32_t own_at_, sources_[Config::kPanels];
};

template <typename Config>
DEVICE void run_gather_warp(const typename Config::Params& params, Smem<Config> smem, int warp) {
  auto scheduler = scheduler_of<Config>(params);
  PipelineState pipeline;
  for (Work work; scheduler.next(work);) {
    griddepcontrol_wait();
    const TokenGather<Config> tokens(params.table[0], work, warp * kWarpSize + lane_index());
#pragma unroll 1
    for (int k_block = work.k_begin; k_block < work.k_end; ++k_block) {
      mbarrier_wait(smem.empty(pipeline.stage), pipeline.phase ^ 1);
      tokens.load(smem.stage(pipeline.stage), k_block);
      cp_async_mbarrier_arrive(smem.landed(pipeline.stage));
      pipeline.advance(params.stages);
    }
  }
  cp_async_wait_all();
}

template <typename Config>
DEVICE void run_fence_warp(const typename Config::Params& params, Smem<Config> smem) {
  auto scheduler = scheduler_of<Config>(params);
  PipelineState pipeline;
  for (Work work; scheduler.next(work);) {
#pragma unroll 1
    for (int k_block = work.k_begin; k_block < work.k_end; ++k_block) {
      mbarrier_wait(smem.landed(pipeline.stage), pipeline.phase);
      hand_over(smem.full(pipeline.stage));
      pipeline.advance(params.stages);
    }
  }
}

}  // namespace wgmma
