// From fp32 accumulators to output values: global scales, bias and activation, all in fp32.
#pragma once

#include "common/scheduler.cuh"
#include "ptx/global.cuh"

// The global scale and the bias of one weight row. Both are zero for tokens of no expert, and for
// rows past N.
struct Channel {
  float scale = 0.0f, bias = 0.0f;
};

// Beside the problem's options, Config gives:
// - kScalesTokens: whether the tokens have a scale at all;
// - kAccGain: the power of two by which the main loop leaves the accumulators too small.
template <typename Config>
struct Epilogue {
  // `which` is 1 for the up matrix of a dual GEMM.
  template <bool kFromL2 = false>
  static DEVICE Channel load_channel(const Group& group, const Tile& tile, int which, int column) {
    Channel channel;
    if (tile.is_zero || column >= group.n) return channel;
    channel.scale = load_value<kFromL2>(&group.weights(which).global_scale_of(tile.matrix, column));
    const Bias& bias = group.bias_of(which);
    if (bias.data != nullptr) {
      channel.bias =
          load_float<kFromL2>(bias.data, bias.index_of(tile.matrix, column), Format(bias.format));
    }
    return channel;
  }

  // Any token of the tile will do, unless the problem has kARowScales.
  static DEVICE float load_token_scale(const Group& group, const Tile& tile, int token) {
    if (Config::kAFormat != Format::fp4 || tile.is_zero) return 1.0f;
    const int row = Config::kARowScales ? min(token, tile.token_end - 1) : 0;
    return group.a.global_scale_of(tile.batch, row);
  }

  // Into L2. Only after griddepcontrol.wait may it go on into L1.
  template <bool kIntoL1 = false>
  static DEVICE void prefetch(const Group& group, const Tile& tile, int column) {
    const auto fetch = [](GlobalAddress at) { kIntoL1 ? at.prefetch_to_l1() : at.prefetch(); };
    if constexpr (Config::kAFormat == Format::fp4) {
      fetch(&group.a.global_scale_of(tile.batch, tile.token_begin));
    }
    if (column >= group.n) return;
#pragma unroll
    for (int which = 0; which < Config::kMatrices; ++which) {
      fetch(&group.weights(which).global_scale_of(tile.matrix, column));
      const Bias& bias = group.bias_of(which);
      if (bias.data == nullptr) continue;
      const int bytes = Format(bias.format) == Format::fp32 ? 4 : 2;
      fetch(GlobalAddress(bias.data) + bias.index_of(tile.matrix, column) * bytes);
    }
  }

  // The scales apply one after the other, since their product can underflow where the result
  // does not.
  static DEVICE float affine(float acc, float token_scale, Channel channel) {
    if constexpr (Config::kScalesTokens) {
      return fmaf(acc * (token_scale * Config::kAccGain), channel.scale, channel.bias);
    }
    return fmaf(acc, channel.scale * Config::kAccGain, channel.bias);
  }

  // Takes results of `affine`. Only a dual GEMM reads `up`.
  static DEVICE float activated(const Group& group, float value, float up) {
    if constexpr (Config::kGated) {
      return apply_gate<Config::kActivation>(value, up, group.activation_parameters);
    } else {
      return activate<Config::kActivation>(value);
    }
  }

  static DEVICE uint8_t* address(const Group& group, const Tile& tile, int token, int column) {
    const int64_t row = tile.batch * group.m + token;
    return group.out + (row * group.n + column) * kBytesOf<Config::kOutFormat>;
  }
};
