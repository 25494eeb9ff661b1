// The activations of core/epilogue.py, in fp32. All of them pass a NaN on, and map zero to zero.
#pragma once

#include "ptx/floats.cuh"

enum class Activation { identity, silu, gelu, gelu_tanh, relu, relu2, clamped_swiglu };

// As `Epilogue.parameters`.
using ActivationParameters = float[3];

DEVICE float sigmoid(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  return rcp_approx(1.0f + ex2_approx(-kLog2E * x));
}

// Unlike fminf and fmaxf, these keep a NaN.
DEVICE float at_most(float x, float limit) { return x > limit ? limit : x; }
DEVICE float at_least(float x, float limit) { return x < limit ? limit : x; }

template <Activation kActivation>
DEVICE float activate(float x) {
  if constexpr (kActivation == Activation::identity) {
    return x;
  } else if constexpr (kActivation == Activation::silu) {
    return x * sigmoid(x);
  } else if constexpr (kActivation == Activation::gelu) {
    constexpr float kRootHalf = 0.7071067811865476f;
    return 0.5f * x * (1.0f + erff(kRootHalf * x));
  } else if constexpr (kActivation == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kRootEightOverPi = 1.5957691216057308f;
    return x * sigmoid(kRootEightOverPi * x * (1.0f + 0.044715f * x * x));
  } else if constexpr (kActivation == Activation::relu) {
    return at_least(x, 0.0f);
  } else {
    static_assert(kActivation == Activation::relu2);
    return at_least(x, 0.0f) * at_least(x, 0.0f);
  }
}

template <Activation kActivation>
DEVICE float apply_gate(float gate, float up, const ActivationParameters& parameters) {
  if constexpr (kActivation == Activation::clamped_swiglu) {
    const auto& [limit, alpha, beta] = parameters;
    gate = at_most(gate, limit);
    return gate * sigmoid(alpha * gate) * (at_least(at_most(up, limit), -limit) + beta);
  } else {
    return activate<kActivation>(gate) * up;
  }
}
