// exp and log to double precision, for any lane type.
#pragma once

#include "math/scaled.h"

namespace torch_ext {

// ln 2, split so that the high part times a whole number below 2^20 is exact.
constexpr double kLn2High = 0x1.62e42feep-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;

// c0 + c1 x + c2 x^2 + ..., as two interleaved Horner chains, which halves the latency.
template <typename V>
TORCH_EXT_INLINE V polynomial(V x, V, double c0, double c1) {
  return multiply_add(x, splat<V>(c1), splat<V>(c0));
}
template <typename V, typename... Rest>
TORCH_EXT_INLINE V polynomial(V x, V squared, double c0, double c1, double c2, Rest... rest) {
  return multiply_add(polynomial(x, squared, c2, rest...), squared, polynomial(x, squared, c0, c1));
}

// e^x for |x| < 2^19, by Taylor's series around the nearest multiple of ln 2.
template <typename V>
TORCH_EXT_INLINE Scaled<V> scaled_exp(V x) {
  const V k = multiply_add(x, splat<V>(0x1.71547652b82fep0), splat<V>(0x1.8p52)) - 0x1.8p52;
  const V r = multiply_add(k, splat<V>(-kLn2Low), multiply_add(k, splat<V>(-kLn2High), x));
  const V tail =
      polynomial(r, r * r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320,
                 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800);
  return {multiply_add(r * r, tail, r) + 1.0, k};
}

// e^(i * the imaginary part of z) times a real number: what turns the real exp into the complex.
template <typename V>
TORCH_EXT_INLINE V with_phase_of(V, V length) {
  return length;
}
template <typename V>
TORCH_EXT_INLINE Complex<V> with_phase_of(Complex<V> z, V length) {
  return {length * Lanes<V>::each([](double angle) { return ::cos(angle); }, z.im),
          length * Lanes<V>::each([](double angle) { return ::sin(angle); }, z.im)};
}

// offset + ln x, for a positive normal x or NaN, by the series of 2 atanh((m - 1) / (m + 1)).
template <typename V>
TORCH_EXT_INLINE V log_plus(V x, V offset) {
  const V k = exponent_of(x * 0x1.6a09e667f3bcdp0);
  const V m = x * power_of_two(-smaller(k, splat<V>(1022)));
  const V z = (m - 1.0) / (m + 1.0);
  const V w = z * z;
  const V series = polynomial(w, w * w, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13,
                              2. / 15, 2. / 17, 2. / 19);
  return multiply_add(k, splat<V>(kLn2High), offset) + multiply_add(z, series, k * kLn2Low);
}
template <typename V>
TORCH_EXT_INLINE Complex<V> log_plus(Complex<V> z, V offset) {
  const V squared = multiply_add(z.re, z.re, z.im * z.im);
  return {multiply_add(log_plus(squared, splat<V>(0)), splat<V>(0.5), offset),
          Lanes<V>::each([](double y, double x) { return ::atan2(y, x); }, z.im, z.re)};
}

}  // namespace torch_ext
