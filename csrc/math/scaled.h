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

// Whether |x| is zero or in [least, most]. For a complex number, both parts must be.
template <typename V>
TORCH_EXT_INLINE auto is_zero_or_within(V x, double least, double most) {
  const V size = magnitude(x);
  return (size <= most) & ((size >= least) | (size == 0.0));
}
template <typename V>
TORCH_EXT_INLINE auto is_zero_or_within(Complex<V> z, double least, double most) {
  return is_zero_or_within(z.re, least, most) & is_zero_or_within(z.im, least, most);
}

// A number is "moderate" if it is zero or its magnitude is in [1 / bound, bound].
template <typename Value>
TORCH_EXT_INLINE auto is_moderate(Value x, double bound) {
  return is_zero_or_within(x, 1 / bound, bound);
}

// x * 2^k, by two multiplications but with one rounding: if the first is inexact, the result is 0
// or infinite anyway. For a very negative k the first factor is zero, which avoids a slow
// underflow.
template <typename Value>
TORCH_EXT_INLINE Value times_power_of_two(Value x, LaneOf<Value> k) {
  const auto last = clamp(k, -1000, 1000);
  const auto first = clamp(k - last, -1023, 1000);
  return times_real(times_real(x, power_of_two(first)), power_of_two(last));
}

// mantissa * 2^exponent. Mantissas must be normal doubles. Those of the two terms of a sum must lie
// within a factor 2^840 of each other, and in multiply_add within 2^256 of one.
template <typename V>
struct Scaled {
  V mantissa, exponent;

  friend TORCH_EXT_INLINE Scaled operator-(Scaled a) { return {-a.mantissa, a.exponent}; }

  friend TORCH_EXT_INLINE Scaled operator*(Scaled a, Scaled b) {
    return {a.mantissa * b.mantissa, a.exponent + b.exponent};
  }

  friend TORCH_EXT_INLINE Scaled operator+(Scaled a, Scaled b) {
    if (Lanes<V>::all(a.exponent == b.exponent)) return {a.mantissa + b.mantissa, b.exponent};
    const Alignment shift(a, b, -900);
    return {a.mantissa * shift.of_a + b.mantissa * shift.of_b, shift.exponent};
  }

  friend TORCH_EXT_INLINE Scaled multiply_add(Scaled a, Scaled b, Scaled c) {
    const Scaled product = a * b;
    if (Lanes<V>::all(product.exponent == c.exponent)) {
      return {Lanes<V>::multiply_add(a.mantissa, b.mantissa, c.mantissa), c.exponent};
    }
    const Alignment shift(product, c, -700);
    return {Lanes<V>::multiply_add(a.mantissa * shift.of_a, b.mantissa, c.mantissa * shift.of_b),
            shift.exponent};
  }

 private:
  // The factors that bring two terms to one exponent. Neither is below 2^lowest: a term scaled that
  // far is already negligible, and a factor of zero would turn infinity into NaN.
  struct Alignment {
    V exponent, of_a, of_b;

    TORCH_EXT_INLINE Alignment(Scaled a, Scaled b, double lowest) {
      // A zero's exponent means nothing, and must not push the other term out of range.
      const V second = select(b.mantissa == 0.0, a.exponent, b.exponent);
      const V first = select(a.mantissa == 0.0, second, a.exponent);
      exponent = larger(first, second);
      of_a = power_of_two(larger(first - exponent, splat<V>(lowest)));
      of_b = power_of_two(larger(second - exponent, splat<V>(lowest)));
    }
  };
};

template <typename Mask, typename V>
TORCH_EXT_INLINE Scaled<V> select(Mask mask, Scaled<V> yes, Scaled<V> no) {
  return {mask ? yes.mantissa : no.mantissa, mask ? yes.exponent : no.exponent};
}

// The exponent is -0 because the compiler may drop x + -0, but not x + 0.
template <typename V>
TORCH_EXT_INLINE Scaled<V> unscaled(V x) {
  return {x, splat<V>(-0.0)};
}

template <typename V>
TORCH_EXT_INLINE auto is_unscaled(Scaled<V> x) {
  return x.exponent == 0.0;
}

template <typename V>
TORCH_EXT_INLINE V mantissa_of(Scaled<V> x) {
  return x.mantissa;
}

// The same number, with its mantissa brought into the range of is_moderate. Infinity and NaN get an
// exponent so large that no run of small factors can make it negative.
template <typename V>
TORCH_EXT_INLINE Scaled<V> rescaled(Scaled<V> x, double bound) {
  const auto moderate = is_moderate(x.mantissa, bound);
  if (Lanes<V>::all(moderate)) return x;
  const V size = magnitude(x.mantissa);
  const V shift = select(moderate, splat<V>(-0.0), clamp(exponent_of(size), -1022, 1022));
  return {x.mantissa * power_of_two(-shift),
          x.exponent + select(size < kInfinity, shift, splat<V>(0x1p50))};
}

template <typename V>
TORCH_EXT_INLINE V rounded(Scaled<V> x) {
  return times_power_of_two(x.mantissa, x.exponent);
}

// rounded(a * b) would round a subnormal twice. This rounds as a product of doubles does, if both
// mantissas are within a factor 2^128 of one.
template <typename V>
TORCH_EXT_INLINE V rounded_product(Scaled<V> a, Scaled<V> b) {
  const V exponent = a.exponent + b.exponent, down = clamp(exponent, -1700, 0);
  const V half = (down * 0.5 + 0x1.8p52) - 0x1.8p52;
  const V product = (a.mantissa * power_of_two(half)) * (b.mantissa * power_of_two(down - half));
  return times_power_of_two(product, larger(splat<V>(0), exponent));
}

// Each part of a complex number has an exponent of its own, since the two may differ by more than
// the range of a double.
template <typename V>
TORCH_EXT_INLINE Complex<Scaled<V>> unscaled(Complex<V> z) {
  return {unscaled(z.re), unscaled(z.im)};
}
template <typename V>
TORCH_EXT_INLINE auto is_unscaled(Complex<Scaled<V>> z) {
  return is_unscaled(z.re) & is_unscaled(z.im);
}
template <typename V>
TORCH_EXT_INLINE Complex<V> mantissa_of(Complex<Scaled<V>> z) {
  return {z.re.mantissa, z.im.mantissa};
}
template <typename V>
TORCH_EXT_INLINE Complex<Scaled<V>> rescaled(Complex<Scaled<V>> z, double bound) {
  return {rescaled(z.re, bound), rescaled(z.im, bound)};
}
template <typename V>
TORCH_EXT_INLINE Complex<V> rounded(Complex<Scaled<V>> z) {
  return {rounded(z.re), rounded(z.im)};
}
template <typename V>
TORCH_EXT_INLINE Complex<V> rounded_product(Complex<Scaled<V>> a, Complex<Scaled<V>> b) {
  return rounded(a * b);
}

// A real or complex value that can neither overflow nor underflow.
template <typename Value>
using Unbounded = decltype(unscaled(Value{}));

template <typename Value>
TORCH_EXT_INLINE Unbounded<Value> scaled(Value x, double bound) {
  return rescaled(unscaled(x), bound);
}

}  // namespace torch_ext
