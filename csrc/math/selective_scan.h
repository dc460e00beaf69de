// The state-space recurrence of Mamba (Gu and Dao, 2023) and Mamba-2 (Dao and Gu, 2024). A column
// is one channel of x over time. Each column has its own vector of states h:
//
//   h[t] = exp(dt[t] * A) * h[t - 1] + dt[t] * x[t] * B[t]
//   y[t] = sum(h[t] * C[t]) + D * x[t]
//
// Below, `decay` is exp(dt * A) and `input` is dt * x. V is a lane type of float or double.
#pragma once

#include <initializer_list>

#include "math/lanes.h"

namespace torch_ext::selective {

constexpr double kLn2 = 0x1.62e42fefa39efp-1;

template <typename V>
TORCH_EXT_INLINE V filled(double value) {
  return splat<V>(static_cast<typename Lanes<V>::Scalar>(value));
}

// 2^r for |r| <= 1/2. The error shrinks with r, so a slow decay does not drift over many steps.
template <typename V>
TORCH_EXT_INLINE V exp2_near_zero(V r) {
  const V one = filled<V>(1);
  if constexpr (sizeof(typename Lanes<V>::Scalar) == 4) {
    // A minimax fit, good to 2e-7.
    V sum = multiply_add(r, filled<V>(0x1.5bc92ap-10), filled<V>(0x1.3cbb44p-7));
    sum = multiply_add(r, sum, filled<V>(0x1.c6b5e4p-5));
    sum = multiply_add(r, sum, filled<V>(0x1.ebfa58p-3));
    sum = multiply_add(r, sum, filled<V>(0x1.62e42cp-1));
    return multiply_add(r, sum, one);
  } else {
    // Taylor's series.
    const V z = r * kLn2;
    V sum = filled<V>(1. / 6227020800);
    for (const double factorial :
         {479001600, 39916800, 3628800, 362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1}) {
      sum = multiply_add(z, sum, filled<V>(1 / factorial));
    }
    return sum;
  }
}

// 2^z. On the CPU a result near or below the least normal number is zero.
template <typename V>
TORCH_EXT_INLINE V exp2(V z) {
  if constexpr (std::is_same_v<V, float>) {
    return ::exp2f(z);  // One instruction of a GPU.
  } else if constexpr (std::is_same_v<V, double>) {
    return ::exp2(z);
  } else {
    constexpr bool kSingle = sizeof(typename Lanes<V>::Scalar) == 4;
    constexpr int kFractionBits = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
    // Adding this rounds to a whole number, and leaves its biased exponent in the low bits.
    const V rounder = filled<V>(1.5 * (int64_t{1} << kFractionBits) + kBias);
    z = smaller(filled<V>(kBias + 1), larger(filled<V>(-kBias), z));
    const V rounded = z + rounder;
    const V power = bit_cast<V>(bit_cast<decltype(z < z)>(rounded) << kFractionBits);
    return exp2_near_zero(z - (rounded - rounder)) * power;
  }
}

// A / ln 2, which decay() takes because it computes a power of two.
template <typename V>
TORCH_EXT_INLINE V rate_of(V A) {
  return A * filled<V>(1 / kLn2);
}

template <typename V>
TORCH_EXT_INLINE V decay(V dt, V rate) {
  return exp2(dt * rate);
}

template <typename V>
TORCH_EXT_INLINE V next_state(V h, V decay, V input, V B) {
  return multiply_add(decay, h, input * B);
}

// One step of the backward pass. grad_h comes in as the gradient of h[t] through later steps, and
// leaves as that of h[t - 1]; times h[t - 1], it is then the gradient of dt * A. The sums over
// columns (grad_B) and over states (grad_input) each gain a term.
template <typename V>
TORCH_EXT_INLINE void step_back(V& grad_h, V grad_y, V decay, V input, V B, V C, V& grad_B,
                                V& grad_input) {
  grad_h = multiply_add(grad_y, C, grad_h);
  grad_B = multiply_add(grad_h, input, grad_B);
  grad_input = multiply_add(grad_h, B, grad_input);
  grad_h = grad_h * decay;
}

}  // namespace torch_ext::selective
