// The epilogue's stores by TMA, without split-K.
#pragma once

#include "wgmma/scheduler.cuh"
#include "wgmma/token_scales.cuh"

namespace wgmma {

// The threads of a warpgroup share out the blocks in its staging buffer.
template <typename Config, int kColumns>
DEVICE void quantize_staged(const typename Config::Record& record, uint32_t staging,
                            int first_token, int tokens, int first_column) {
  constexpr int kRowBlocks = kColumns / kBlockValues;
  const Nvfp4Writer<Config> writer(record);
  const uint32_t thread = fresh_thread_index() % kWarpgroupThreads, block = thread % kRowBlocks;
  const int column = first_column + block * kBlockValues;
  if (column >= record.group.n) return;
#pragma unroll 1
  for (int token = thread / kRowBlocks; token < tokens; token += kWarpgroupThreads / kRowBlocks) {
    Vector values[kBlockVectors];
#pragma unroll
    for (int at = 0; at < kBlockVectors; ++at) {
      ld_shared_v4(values[at], staging + swizzled_offset<kColumns * 2>(token, block * 2 + at));
    }
    writer.store(values, first_token + token, column);
  }
}

// Each warpgroup transposes its columns into a staging buffer, a round of tokens at a time. TMA
// then writes whole rows, while the warpgroup goes on to its next tile.
template <typename Config, typename Scales>
DEVICE void store_by_tma(const typename Config::Accumulators& acc, const Work& work,
                         const WarpEpilogue<Config>& epilogue, Scales& scales,
                         const typename Config::Record& record, uint32_t buffer) {
  constexpr int kTokens = Config::kStagingTokens, kRuns = WarpEpilogue<Config>::kRuns;
  constexpr int kRoundPanels = kTokens / kPanelTokens, kPanelsAtOnce = 2 - kRoundPanels % 2;
  constexpr int kColumns = kWarpgroupRows / Config::kMatrices, kRowBytes = kColumns * 2;
  static_assert(Config::kBlockM % kTokens == 0 && Config::kWideStores);
  const uint32_t thread = fresh_thread_index(), warp = thread / kWarpSize;
  const uint32_t warpgroup = warp / kWarpgroupWarps, matrix = thread / 8 % 4;
  const uint32_t staging = buffer + warpgroup * (kTokens * kRowBytes);
  const uint32_t own_row = matrix / kRuns % kPanelsAtOnce * kPanelTokens + thread % 8;
  const uint32_t own_chunk = warp % kWarpgroupWarps * kRuns + matrix % kRuns;
  const uint32_t own_at = staging + swizzled_offset<kRowBytes>(own_row, own_chunk);
  const bool issues = thread % kWarpgroupThreads == 0;
  scales.publish(thread);

#pragma unroll
  for (int first = 0; first < Config::kPanels; first += kRoundPanels) {
    if (first > 0 && first >= work.panels) break;
    take_back_from_tma_store(warpgroup, issues);
#pragma unroll
    for (int panel = first; panel < first + kRoundPanels; panel += kPanelsAtOnce) {
      if (Config::kForm != Form::dense && panel % 4 == 0 && panel >= work.panels) break;
      uint32_t pairs[kPanelsAtOnce * kRuns];
#pragma unroll
      for (int at = 0; at < kPanelsAtOnce; ++at) {
        epilogue.to_pairs(pairs + at * kRuns, acc + (panel + at) * 4, scales.of_panel(panel + at));
      }
      stmatrix_trans(own_at + (panel - first) * kPanelTokens * kRowBytes, pairs);
    }
    hand_to_tma_store(warpgroup);
    if constexpr (Config::kQuantizesOut) {
      const int token = work.first_token + first * kPanelTokens;
      quantize_staged<Config, kColumns>(record, staging, token,
                                        min(work.token_end - token, kTokens),
                                        work.first_column + warpgroup * kColumns);
      // A stage is handed back with no fence, which holds only if no other load is outstanding.
      __syncwarp();
      finish_smem_accesses();
    } else if (issues) {
      if constexpr (Config::Table::kInGlobalMemory) fence_proxy_tensormap_acquire(record.out_map());
      const int token = work.first_token + first * kPanelTokens;
      const RowWindow<kTokens> rows(work.batch * record.group.m + token,
                                    min(work.token_end - token, kTokens));
      const int column = work.first_column + warpgroup * kColumns;
      tma_store_3d(record.out_map(), column * 2, rows.i, rows.j, staging);
    }
    __syncwarp();
  }
}

}  // namespace wgmma
