// What every GEMM kernel knows of its problem at compile time. `problem_defines` in
// ptx_kernels/groups.py sets the macros. A family's Config derives from this and adds its tile.
#pragma once

#include "epilogue/activation.cuh"

// As `Problem.form`.
enum class Form { dense, list, experts };

struct ProblemOptions {
  static constexpr Form kForm = Form::FORM;
  static constexpr Format kAFormat = Format::A_FORMAT;
  static constexpr Format kOutFormat = Format::OUT_FORMAT;
  static constexpr Activation kActivation = Activation::ACTIVATION;
  static constexpr bool kGated = GATED;
  static constexpr int kMatrices = kGated ? 2 : 1;      // Of weights: gate and up, or just one.
  static constexpr bool kARowScales = A_ROW_SCALES;     // Each token has its own global scale.
  static constexpr bool kQuantizesOut = QUANTIZES_OUT;  // See epilogue/nvfp4.cuh.
  static constexpr int kTableCapacity = TABLE_CAPACITY;
  static constexpr bool kReadsOffsetsEarly = false;  // Before griddepcontrol.wait.
};
