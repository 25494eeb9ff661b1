// How a fused kernel's producer warps turn each stage's tokens into permuted 16-bit ones.
//
// K may be visited in any order if both operands agree. Dequantization is cheapest if lane t keeps
// piece t of its weight row, so the tokens are permuted to match: in each block of 128, the 16-byte
// chunk 4w + p of a token holds, for each of the four pieces, pair p of its word w.
#pragma once

#include "wgmma/scheduler.cuh"

namespace wgmma {

// Lane 8w + r takes word w of each piece of the panel's token r.
template <typename Config>
DEVICE void convert_panel(uint32_t stage, uint32_t first_token, uint32_t panel, int k_left) {
  using Offsets = Stage<Config>;
  const uint32_t token = panel * kPanelTokens + lane_index() % kPanelTokens;
  const uint32_t word = lane_index() / kPanelTokens;
  const auto chunk_address = [&](uint32_t chunk) {
    // The swizzle repeats with every panel, so a lane works its part of this out only once.
    const uint32_t rows = stage + Offsets::kA + panel * kPanelTokens * kTokenRowBytes;
    return rows + (chunk / 8 * Offsets::kATileBytes +
                   swizzled_offset<kTokenRowBytes>(lane_index() % kPanelTokens, chunk % 8));
  };

  uint32_t pairs[kPieces][4];
  if constexpr (Config::kPackedTokens) {
    const uint32_t row = first_token % kAtomRows + token;
    const uint32_t sfa =
        stage + Offsets::kSfa + row / kAtomRows * Offsets::kAtomRowBytes + offset_in_atom(row);
    const uint32_t atom_scales[] = {ld_shared_u32(sfa), ld_shared_u32(sfa + kAtomBytes)};
    uint32_t codes[kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t offset = swizzled_offset<Offsets::kCodeRowBytes>(token, piece) + word * 4;
      codes[piece] = ld_shared_u32(stage + Offsets::kPackedA + offset);
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t bytes = __byte_perm(atom_scales[piece / 2], 0, word < 2 ? 0x20 : 0x31);
      const uint32_t scale = broadcast_half(dequantize_scales<Format::fp16>(bytes), piece % 2);
      // Scales past K are padding, and may be NaN.
      const bool inside = Config::kWholeKBlocks || piece * kPieceK < k_left;
      dequantize_word<Format::fp16>(pairs[piece], codes[piece], inside ? scale : 0);
    }
  } else {
    uint32_t values[kPieces][4];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      ld_shared_v4(values[piece], chunk_address(piece * 4 + word));
    }
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) pair_like_codes(pairs[piece], values[piece]);
    __syncwarp();  // The tokens are permuted in place.
  }
#pragma unroll
  for (int p = 0; p < 4; ++p) {
    st_shared_v4(chunk_address(word * 4 + p), {pairs[0][p], pairs[1][p], pairs[2][p], pairs[3][p]});
  }
}

// A stage whose tokens are on their way, and then need converting.
template <typename Config>
struct LoadedStage {
  PipelineState place;
  uint32_t first_token, panels;
  int k_left;

  DEVICE void convert(Smem<Config> smem) const {
    mbarrier_wait(smem.landed(place.stage), place.phase);
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      if (Config::kForm != Form::dense && panel > 0 && panel >= panels) break;
      convert_panel<Config>(smem.stage(place.stage), first_token, panel, k_left);
    }
    hand_over(smem.full(place.stage));
  }
};

}  // namespace wgmma
