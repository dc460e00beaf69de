// Doubles with a separate exponent, so that a regrouped product cannot leave their range.
//
// Scaling by a power of two is exact, so the results are those of doubles with no overflow or
// underflow. Every choice is made lane by lane; a branch on all lanes only skips work that would
// change nothing. A lane's bits therefore never depend on its neighbours.
#pragma once

#include "math/complex.h"

namespace torch_ext {

// 2^k for a whole k from -1022 to 1023, and zero for -1023.
template <typename V>
TORCH_EXT_INLINE V power_of_two(V k) {
  return bit_cast<V>(bits_of(k + (0x1p52 + 1023)) << 52);
}

// floor(log2(x)) for a positive normal x.
template <typename V>
TORCH_EXT_INLINE V exponent_of(V x) {
  return bit_cast<V>((bits_of(x) >> 52) | bits_of(0x1p52)) - (0x1p52 + 1023);
}

// Whether the size of x is zero or in this range.
template <typename Value>
TORCH_EXT_INLINE auto is_zero_or_within(Value x, double least, double most) {
  const auto size = magnitude(x);
  return (size <= most) & ((size >= least) | (size == 0.0));
}

template <typename Value>
TORCH_EXT_INLINE auto is_moderate(Value x, double bound) {
  return is_zero_or_within(x, 1 / bound, bound);
}

// mantissa * 2^exponent. Mantissas must be normal doubles, and those of two terms of a sum within
// a factor 2^840 of each other.
template <typename Value>
struct Scaled {
  using V = LaneOf<Value>;

  Value mantissa;
  V exponent;

  // The exponent is -0 because the compiler may drop x + -0, but not x + 0.
  static TORCH_EXT_INLINE Scaled plain(Value x) { return {x, splat<V>(-0.0)}; }

  // The same number, with a mantissa that is moderate. Infinity and NaN get an exponent that no
  // run of small factors can make negative.
  TORCH_EXT_INLINE Scaled rescaled(double bound) const {
    const auto moderate = is_moderate(mantissa, bound);
    if (Lanes<V>::all(moderate)) return *this;
    const V size = magnitude(mantissa);
    const V shift = select(moderate, splat<V>(-0.0), clamp(exponent_of(size), -1022, 1022));
    return {select(moderate, mantissa, times_real(mantissa, power_of_two(-shift))),
            exponent + select(size < kInfinity, shift, splat<V>(0x1p50))};
  }

  // Rounded to a double, once: where the first product is inexact, the second is 0 or infinite.
  // Far below the range the first factor is zero, which spares processors a slow underflow.
  TORCH_EXT_INLINE Value value() const {
    const V last = clamp(exponent, -1000, 1000);
    const V first = clamp(exponent - last, -1023, 1000);
    return times_real(times_real(mantissa, power_of_two(first)), power_of_two(last));
  }

  // (a * b).value() would round a subnormal twice. This rounds as a product of doubles does, if
  // both mantissas are within a factor 2^128 of one.
  friend TORCH_EXT_INLINE Value product_value(Scaled a, Scaled b) {
    const V exponent = a.exponent + b.exponent, down = clamp(exponent, -1700, 0);
    const V half = (down * 0.5 + 0x1.8p52) - 0x1.8p52;
    const Value product = times_real(a.mantissa, power_of_two(half)) *
                          times_real(b.mantissa, power_of_two(down - half));
    return Scaled{product, larger(splat<V>(0), exponent)}.value();
  }

  friend TORCH_EXT_INLINE Scaled operator*(Scaled a, Scaled b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  friend TORCH_EXT_INLINE Scaled operator+(Scaled a, Scaled b) {
    if (Lanes<V>::all(a.exponent == b.exponent)) return {a.mantissa + b.mantissa, b.exponent};
    // A zero's exponent means nothing, and must not push the other term out of range.
    const V of_b = select(magnitude(b.mantissa) == 0.0, a.exponent, b.exponent);
    const V of_a = select(magnitude(a.mantissa) == 0.0, of_b, a.exponent);
    const V top = larger(of_a, of_b);
    // A term scaled by 2^-900 is as negligible as by anything less, and infinity survives it.
    const V lowest = splat<V>(-900);
    return {times_real(a.mantissa, power_of_two(larger(of_a - top, lowest))) +
                times_real(b.mantissa, power_of_two(larger(of_b - top, lowest))),
            top};
  }
};

}  // namespace torch_ext
