// The constants that derive from ring_gemm.cu's options, its parameters, and the layout of a stage.
#pragma once

#include "dequantize/fp8.cuh"
#include "stream_k/scheduler.cuh"

namespace ring {

constexpr int kMmaRows = 16;                // Weight rows, which are the M side of an mma.sync.
constexpr int kAtomCodeBytes = kAtomK / 2;  // One row's codes under one atom of scales.
constexpr int kChunkBytes = 16;             // One cp.async.

template <typename Options>
struct RingConfig : Options, AccScaling<Options> {
  using AccScaling<Options>::kFp8;
  using AccScaling<Options>::kBlockScaled;

  static constexpr int kWarps = Options::kRowWarps * Options::kKWarps;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kRowTiles = Options::kRowWarps * Options::kWarpRowTiles;
  static constexpr int kWeightRows = kRowTiles * kMmaRows;
  static constexpr int kBlockN = kWeightRows / Options::kMatrices;
  static constexpr int kPanels = Options::kBlockM / kPanelTokens;

  // Whether the epilogue's scales and biases can stay in registers during the main loop. A thread
  // needs about 6 registers for each 16 x 8 MMA tile and 80 besides. Both numbers are from ptxas.
  static constexpr int kMmaTiles = Options::kWarpRowTiles * kPanels;
  static constexpr int kMostRegisters = 65536 / kThreads / Options::kCtasPerSm;
  static constexpr bool kHasSpareRegisters = kMmaTiles * 6 + 80 <= kMostRegisters && kMmaTiles < 32;

  // A step is the K that a warp multiplies between two barriers. A stage has one for each K warp.
  static constexpr int kStepAtoms = kFp8 || kBlockScaled ? 2 : 1;
  static constexpr int kStepK = kStepAtoms * kAtomK;
  static constexpr int kSteps = Options::kKWarps;
  static constexpr int kAtoms = Options::kBlockK / kAtomK;
  static_assert(kSteps * kStepK == Options::kBlockK);

  struct Record {
    Group group;
    Fp8Scales fp8_scales;
    const uint8_t* tokens;  // `a` itself, or what the prepass wrote.
    int token_row_bytes;
    int a_matrix_rows;  // Rows of `tokens` from one matrix to the next.
    int work_end;
  };
  using Table = GroupTable<Record, Options::kTableCapacity>;

  struct Params {
    Table table;
    StreamK stream_k;
    int streamed_panels;  // The panels in each slot of stream-K's partial sums.
  };

  using Accumulators = float[Options::kWarpRowTiles][kPanels * 4];

  static DEVICE constexpr Tiling tiling() {
    // reduce.cu cuts a dense GEMM's tokens into equal tiles, so this must too.
    constexpr uint32_t kStep = Options::kForm == Form::dense ? 1 : Options::kWidthStep;
    return {.block_m = Options::kBlockM,
            .block_n = kBlockN,
            .m_step = kStep,
            .n_alignment = kBlockN,
            .lowest_m = Options::kBlockM};
  }
};

// Byte offsets within a stage:
//
//   tokens        [step][token][128 bytes, or 64 of NVFP4]
//   token scales  [atom][token][4 bytes], only for the block-scaled MMA
//   scales        [matrix][row of atoms][atom][512 bytes]
//   codes         [atom][matrix][row][32 bytes]
//
// Chunks are swizzled within a row, so that no load of a fragment has a bank conflict.
template <typename Config>
struct Stage {
  static constexpr int kTokenRowBytes = Config::kBlockScaled ? 64 : 128;
  static constexpr int kTokenStepBytes = Config::kBlockM * kTokenRowBytes;
  static constexpr int kAtomRowBytes = Config::kAtoms * kAtomBytes;
  // The padding puts the atoms of one row in different banks, for the copies.
  static constexpr int kCodeAtomBytes =
      Config::kWeightRows * kAtomCodeBytes + (Config::kAtoms == 1   ? 0
                                              : Config::kAtoms == 2 ? 64
                                                                    : 32);

  static constexpr int kSfa = Config::kSteps * kTokenStepBytes;
  static constexpr int kSfb = kSfa + Config::kBlockScaled * Config::kAtoms * Config::kBlockM * 4;
  static constexpr int kB = kSfb + Config::kMatrices * Config::kSfbAtomRows * kAtomRowBytes;
  static constexpr int kBytes = round_up(kB + Config::kAtoms * kCodeAtomBytes, 128);
  static_assert(kBytes == Config::kStageBytes);

  // In the stage's first step.
  static DEVICE uint32_t token_chunk(uint32_t token, uint32_t chunk) {
    const uint32_t swizzle =
        Config::kBlockScaled ? token / 2 % 4 : token % 2 * (Config::kFp8 ? 4 : 1);
    return token * kTokenRowBytes + (chunk ^ swizzle) * kChunkBytes;
  }

  // In the stage's first atom. The rows of the up matrix follow those of the gate.
  static DEVICE uint32_t code_chunk(uint32_t row, uint32_t chunk) {
    return kB + row * kAtomCodeBytes + (chunk ^ row / 4 % 2) * kChunkBytes;
  }
};

}  // namespace ring
