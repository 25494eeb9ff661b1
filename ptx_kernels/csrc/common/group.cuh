// What the host tells a kernel about each group. ptx_kernels/groups.py builds these structs.
#pragma once

#include "common/sf_layout.cuh"
#include "epilogue/activation.cuh"

struct Operand {
  const uint8_t* data;
  const uint8_t* scales;
  const float* global_scale;
  int64_t matrix_stride, row_stride;  // Strides of `global_scale`; zero where all share one.

  DEVICE const float& global_scale_of(int matrix, int row) const {
    return global_scale[matrix * matrix_stride + row * row_stride];
  }
};

struct Bias {
  const void* data;  // Null if there is none.
  int64_t format;
  int64_t matrix_stride;

  DEVICE int64_t index_of(int matrix, int column) const { return matrix * matrix_stride + column; }
};

struct Group {
  Operand a, b, b2;
  Bias bias, bias2;
  const int* offsets;
  uint8_t* out;
  int m, n, k;
  int count;  // Matrices in b.
  ActivationParameters activation_parameters;

  // `which` is 1 for the up matrix of a dual GEMM.
  DEVICE const Operand& weights(int which) const { return which ? b2 : b; }
  DEVICE const Bias& bias_of(int which) const { return which ? bias2 : bias; }

  // Where tokens are gathered, the experts' ends are followed by the row of `a` for each token.
  DEVICE uint32_t source_of(int token) const { return offsets[count + token]; }
};

// One record per group: among the kernel's parameters, or in global memory if kCapacity is 0.
// A record's `work_end` counts the units of work in its group and in all before it.
template <typename Record, int kCapacity>
struct RecordStorage {
  using Type = Record[kCapacity];
};

template <typename Record>
struct RecordStorage<Record, 0> {
  using Type = const Record*;
};

template <typename Record, int kCapacity>
struct GroupTable {
  static constexpr bool kInGlobalMemory = kCapacity == 0;

  typename RecordStorage<Record, kCapacity>::Type records;
  int size;

  DEVICE const Record& operator[](int index) const { return records[kCapacity == 1 ? 0 : index]; }

  // Finds the group of a unit of work, and makes `unit` relative to it. False past the end.
  DEVICE bool locate(int& unit, int& group) const {
    group = 0;
    if constexpr (kCapacity != 1) {
      for (int last = size - 1; group < last;) {
        const int middle = (group + last) / 2;
        if (unit < (*this)[middle].work_end) {
          last = middle;
        } else {
          group = middle + 1;
        }
      }
    }
    if (unit >= (*this)[group].work_end) return false;
    if (group > 0) unit -= (*this)[group - 1].work_end;
    return true;
  }
};
