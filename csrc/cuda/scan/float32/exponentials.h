// Sums of exponentials in float32. Each is held relative to its largest term so far, so it needs
// one exp for a term, and cannot overflow (Milakov and Gimelshein, 2018).
#pragma once

#include "cuda/scan/float32/numbers.h"
#include "math/scan/log_sum.h"

namespace torch_ext::gpu {

constexpr float kLn2 = 0.693147181f;
// An exponential up to e^kMostPower is far from overflow.
constexpr float kMostPower = 64;

// e^x, or zero for NaN. It squares e^(x / 2), since fast_exp2 gives no subnormals.
TORCH_EXT_DEVICE float exp_or_zero(float x) {
  x = ::fmaxf(x, -128);
  const float exponent = x * (0.5f / kLn2), root = fast_exp2(exponent);
  // Rounding the exponent would otherwise cost |x| roundings of the result.
  return root * ::fmaf(root, ::fmaf(exponent, -2 * kLn2, x), root);
}

// ln(1 + x) for x >= 0. Near 1, fast_log2 has only a small absolute error, so small x take the
// series of 2 atanh(x / (2 + x)).
TORCH_EXT_DEVICE float log_of_one_plus(float x) {
  const float z = x * fast_reciprocal(2 + x), w = z * z;
  const float series = ::fmaf(w, ::fmaf(w, ::fmaf(w, 2.f / 9, 2.f / 7), 2.f / 5), 2.f / 3);
  const float small = z * ::fmaf(w, series, 2), large = fast_log2(1 + x) * kLn2;
  return x < 0.5f ? small : large;
}

// e^top * (1 + rest). Keeping the 1 apart keeps a logarithm near zero accurate.
struct FloatLogSum {
  float top, rest = 0;
  bool is_ordinary = true;

  // Adds e^x.
  friend TORCH_EXT_DEVICE FloatLogSum operator+(FloatLogSum sum, float x) {
    const float ratio = exp_or_zero(-::fabsf(x - sum.top));
    return {::fmaxf(sum.top, x), ::fmaf(sum.rest, x > sum.top ? ratio : 1, ratio), x == x};
  }
};

// sum * e^level.
struct FloatExponentials {
  float sum, level;
  bool is_ordinary = true;

  // The largest ordinary sum. With a larger one, a ratio that underflows to zero would change the
  // result.
  static constexpr float kMost = 0x1p40f;

  // Converts from float64. It picks a level that a float holds exactly, and at which the sum is
  // near one.
  static TORCH_EXT_DEVICE FloatExponentials of(Exponentials<double> x) {
    const auto level = float(multiply_add(exponent_of(magnitude(x.sum)), kLn2High, x.level));
    const double gap = x.level == level ? 0 : clamp(x.level - level, -700, 700);
    const auto sum = float(x.sum * Exponentials<double>::exp(gap, gap));
    return {sum, level, ::fabsf(sum) <= kMost};
  }

  TORCH_EXT_DEVICE Exponentials<double> widened() const {
    const auto unit = Exponentials<double>::of(level);
    return {unit.sum * sum, unit.level};
  }

  friend TORCH_EXT_DEVICE FloatExponentials operator+(FloatExponentials a, FloatExponentials b) {
    const float ratio = exp_or_zero(-::fabsf(b.level - a.level));
    const bool rises = b.level > a.level;
    const float sum = ::fmaf(rises ? a.sum : b.sum, ratio, rises ? b.sum : a.sum);
    return {sum, ::fmaxf(a.level, b.level),
            bool((::fabsf(sum) <= kMost) & (::fabsf(b.sum) <= kMost) & (b.level == b.level))};
  }
};

}  // namespace torch_ext::gpu
