// Where the rows of a tile lie in global memory.
#pragma once

#include "direct/config.cuh"

namespace direct {

template <typename Config>
class TileRows {
 public:
  DEVICE TileRows(const Record& record, const Tile& tile)
      : record_(record), group_(record.group), tile_(tile) {}

  // The output column of one row of a comb. It may lie past N.
  DEVICE int column(uint32_t comb, uint32_t row) const {
    const uint32_t first = tile_.first_column;
    return first / kAtomRows * kAtomRows + first % kAtomRows / 4 +
           comb % Config::kCombsPerMatrix * 8 + row / 8 * 32 + row % 8;
  }

  // Rows past an edge repeat the last, and their results are dropped.
  DEVICE const uint8_t* weights(int comb, int row) const {
    const int64_t index = int64_t{tile_.matrix} * group_.n + min(column(comb, row), group_.n - 1);
    return operand(comb).data + index * (uint32_t(group_.k) / 2);
  }

  DEVICE const uint8_t* weight_atoms(int comb) const {
    return atoms_of_row(operand(comb).scales, group_.n, group_.k, tile_.matrix, tile_.first_column);
  }

  DEVICE const uint8_t* tokens(int token) const {
    const int64_t index = int64_t{tile_.batch} * record_.a_matrix_rows + clamped(token);
    return group_.a.data + index * (uint32_t(group_.k) / kPieceK * Config::kAPieceBytes);
  }

  DEVICE const uint8_t* token_scales(int token) const {
    return atoms_of_row(group_.a.scales, group_.m, group_.k, tile_.batch, clamped(token)) +
           offset_in_atom(clamped(token));
  }

 private:
  DEVICE const Operand& operand(int comb) const {
    return comb < Config::kCombsPerMatrix ? group_.b : group_.b2;
  }

  DEVICE int clamped(int token) const {
    return min(tile_.first_token + token, tile_.token_end - 1);
  }

  const Record& record_;
  const Group& group_;
  const Tile& tile_;
};

}  // namespace direct
