// Copy one block of K into a warp's stage, and read it back as the MMAs take it.
//
// What lies past K, or past the tile's last token, is filled with zeros.
#pragma once

#include "ptx/async_copy.cuh"
#include "ptx/shared.cuh"
#include "skinny/config.cuh"

namespace skinny {

// Makes the compiler finish an address here. It would otherwise put the arithmetic off until the
// first use, which comes after griddepcontrol.wait.
DEVICE void compute_here(const uint8_t*& address) { asm volatile("" : "+l"(address)); }

// A lane's piece of one row of each sector, and its two scales.
struct Strip {
  uint32_t codes[2][4];
  uint32_t scales[2];
};

template <typename Config>
class WeightLoader {
 public:
  DEVICE WeightLoader(const Record& record, const Tile& tile, uint32_t block)
      : policy_(record.caching.policy<Config>()) {
    const Group& group = record.group;
    const uint32_t lane = lane_index(), row_bytes = uint32_t(group.k) / 2;
    const uint32_t first_row = uint32_t(tile.first_column) / kAtomRows * kAtomRows;
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      codes_[which] = group.weights(which).data + block * (kBlockK / 2) +
                      (int64_t{tile.matrix} * group.n + first_row) * row_bytes;
    }
    // Eight lanes copy a strip's scales, which lie in the stage as [atom][sector][row].
    const uint32_t half = lane / 2 % 2, atom = block * kBlockAtoms + lane / 4 % 2;
    const uint8_t* scales = Config::kGated && half ? group.b2.scales : group.b.scales;
    scales_ = atoms_of_row(scales, group.n, group.k, tile.matrix, first_row) + atom * kAtomBytes +
              lane % 2 * 16 + !Config::kGated * half * kSectorBytes;

    // Lane s works out the offsets of sector s, and shuffles pass them to the other lanes. Rows
    // past N repeat the last, and their results are dropped.
    const uint32_t position = tile.first_column - first_row + lane * kSectorRows;
    const uint32_t last_row = min(group.n - 1 - first_row, 2 * kAtomRows - 1);
    const uint32_t sector_codes = row_at(position) * row_bytes;
    const uint32_t sector_scales =
        min(position, last_row) / kAtomRows * ceil_div(group.k, kAtomK) * kAtomBytes +
        position % kAtomRows / kSectorRows * kSectorBytes;
    const uint32_t piece = lane % kPieces * kPieceBytes;
#pragma unroll
    for (int sector = 0; sector < kSectors; ++sector) {
      code_offsets_[sector] = min(__shfl_sync(kAllLanes, sector_codes, sector) +
                                      (row_at(lane / kPieces) * row_bytes + piece),
                                  last_row * row_bytes + piece);
    }
#pragma unroll
    for (int strip = 0; strip < Config::kStrips; ++strip) {
      scale_offsets_[strip] = __shfl_sync(kAllLanes, sector_scales, strip * 2 / Config::kMatrices);
    }
    for (const uint8_t*& address : codes_) compute_here(address);
    compute_here(scales_);
    // It counts from the lane's own bytes, which spares a register for the start of the stage.
    scales_at_ =
        opaque(lane / 2 % 2 * 2 * kSectorBytes + lane / kPieces * 4 + lane % 2 * 2 - lane * 16);
  }

  // Brings the first block into L2.
  DEVICE void prefetch(int k_left) const {
    if (is_past_k<Config>(lane_index() % kPieces * kPieceK, k_left)) return;
#pragma unroll
    for (int at = 0; at < Config::kStrips * 2; ++at) {
      GlobalAddress(codes_[at % Config::kMatrices] + code_offsets_[at / Config::kMatrices])
          .prefetch();
      if (at % 2 && lane_index() < 8 && !is_past_k<Config>(kAtomK, k_left))
        GlobalAddress(scales_ + scale_offsets_[at / 2]).prefetch();
    }
  }

  // `own_bytes` are this lane's first 16 in the stage. `k_left` counts from the start of the block.
  DEVICE void copy(uint32_t own_bytes, int strip, int k_left) const {
    const uint32_t lane = lane_index(), destination = own_bytes + offset_of(strip);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int which = Config::kGated ? half : 0;
      const int sector = Config::kGated ? strip : strip * 2 + half;
      cp_async_or_zeros(destination + half * Config::kSectorCodeBytes, codes_[which],
                        code_offsets_[sector], is_past_k<Config>(lane % kPieces * kPieceK, k_left),
                        policy_);
    }
    cp_async_or_zeros(destination + Config::kStripScalesAt, scales_, scale_offsets_[strip],
                      is_past_k<Config>(lane / 4 * kAtomK, k_left), policy_, lane < 8);
  }

  DEVICE void advance(uint32_t blocks) {
#pragma unroll
    for (const uint8_t*& address : codes_) address += blocks * (kBlockK / 2);
    scales_ += blocks * (kBlockAtoms * kAtomBytes);
  }

  DEVICE Strip read(uint32_t own_bytes, int strip) const {
    Strip loaded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      loaded.scales[half] =
          ld_shared_u16(own_bytes + scales_at_ +
                        (offset_of(strip) + Config::kStripScalesAt + half * kSectorBytes));
      ld_shared_v4(loaded.codes[half],
                   own_bytes + (offset_of(strip) + half * Config::kSectorCodeBytes));
    }
    return loaded;
  }

 private:
  static constexpr int kSectors = Config::kBlockN / kSectorRows;

  static DEVICE constexpr uint32_t offset_of(int strip) {
    return Config::kStripsAt + strip * Config::kStripBytes;
  }

  const uint64_t policy_;
  const uint8_t *codes_[Config::kMatrices], *scales_;
  uint32_t code_offsets_[kSectors], scale_offsets_[Config::kStrips], scales_at_;
};

// A lane's piece of one token, as [word][pair].
using Piece = uint32_t[4][4];

// For 16-bit tokens. Half a warp copies a token's 256 bytes, and a swizzle spreads the reads of a
// piece over the banks.
template <typename Config>
class TokenLoader {
 public:
  DEVICE TokenLoader(const Record& record, const Tile& tile, uint32_t block)
      : row_bytes_(record.group.k * 2),
        lane_offset_(opaque(lane_index() / 16 * row_bytes_ + lane_index() % 16 * 16)),
        tokens_left_(tile.token_end - tile.first_token - lane_index() / 16) {
    const int64_t row = int64_t{tile.batch} * record.a_matrix_rows + tile.first_token;
    values_ = record.group.a.data + row * row_bytes_ + block * Config::kTokenBytes;
    compute_here(values_);
  }

  DEVICE void copy(uint32_t stage, int k_left) const {
    const uint32_t chunk = lane_index() % 16;
    const uint32_t destination = stage + offset_of(lane_index() / 16, chunk);
    const int tokens = is_past_k<Config>(chunk * 8, k_left) ? 0 : tokens_left_;
#pragma unroll
    for (int token = 0; token < Config::kBlockM; token += 2) {
      cp_async_or_zeros(destination + token * Config::kTokenBytes, values_ + token * row_bytes_,
                        lane_offset_, token >= tokens);
    }
  }

  DEVICE void advance(uint32_t blocks) { values_ += blocks * Config::kTokenBytes; }

  static DEVICE void read(Piece& piece, uint32_t stage, int panel) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint32_t offset = offset_of(lane_index() / kPieces, lane_index() % kPieces * 4 + word);
      uint32_t values[4];
      ld_shared_v4(values, stage + panel * Config::kPanelBytes + offset);
      pair_like_codes(piece[word], values);
    }
  }

 private:
  static DEVICE uint32_t offset_of(uint32_t token, uint32_t chunk) {
    return token * Config::kTokenBytes + (chunk ^ chunk / 8 ^ token % 2 * 2) * 16;
  }

  const uint32_t row_bytes_, lane_offset_;
  const int tokens_left_;
  const uint8_t* values_;
};

// For NVFP4 tokens. A lane copies the piece that it reads, and the four scales of that atom.
template <typename Config>
class PackedTokenLoader {
 public:
  DEVICE PackedTokenLoader(const Record& record, const Tile& tile, uint32_t block)
      : tokens_left_(tile.token_end - tile.first_token - lane_index() / kPieces) {
    const Group& group = record.group;
    const uint32_t piece = block * kPieces + lane_index() % kPieces;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      const int token = tile.first_token + panel * kPanelTokens + lane_index() / kPieces;
      const int64_t row = int64_t{tile.batch} * record.a_matrix_rows + token;
      codes_[panel] = group.a.data + row * (uint32_t(group.k) / 2) + piece * kPieceBytes;
      scales_[panel] = atoms_of_row(group.a.scales, group.m, group.k, tile.batch, token) +
                       offset_in_atom(token) + piece / 2 * kAtomBytes;
    }
  }

  DEVICE void copy(uint32_t stage, int k_left) const {
    const bool is_past = is_past_k<Config>(lane_index() % kPieces * kPieceK, k_left);
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      const bool zeros = is_past || panel * kPanelTokens >= tokens_left_;
      const uint32_t first = stage + panel * Config::kPanelBytes;
      cp_async_or_zeros<16>(first + lane_index() * 16, codes_[panel], zeros);
      cp_async_or_zeros<4>(first + Config::kPanelScalesAt + lane_index() * 4, scales_[panel],
                           zeros);
    }
  }

  DEVICE void advance(uint32_t blocks) {
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      codes_[panel] += blocks * Config::kTokenBytes;
      scales_[panel] += blocks * (kBlockAtoms * kAtomBytes);
    }
  }

  static DEVICE void read(Piece& piece, uint32_t stage, int panel) {
    const uint32_t lane = lane_index(), first = stage + panel * Config::kPanelBytes;
    const uint32_t bytes = ld_shared_u16(first + Config::kPanelScalesAt + lane * 4 + lane % 2 * 2);
    const uint32_t scales = dequantize_scales<Config::kMmaFormat>(bytes);
    uint32_t codes[4];
    ld_shared_v4(codes, first + lane * 16);
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      dequantize_word<Config::kMmaFormat>(piece[word], codes[word],
                                          broadcast_half(scales, word / 2));
    }
  }

 private:
  const int tokens_left_;
  GlobalAddress codes_[Config::kPanels], scales_[Config::kPanels];
};

}  // namespace skinny
