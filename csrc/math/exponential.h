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

// length * e^(i * Im z), or just `length` for a real z. With length = e^(Re z), this is e^z.
template <typename V>
TORCH_EXT_INLINE V with_phase_of(V, V length) {
  return length;
}
template <typename V>
TORCH_EXT_INLINE Complex<V> with_phase_of(Complex<V> z, V length) {
  return {length * Lanes<V>::each([](double angle) { return ::cos(angle); }, z.im),
          length * Lanes<V>::each([](double angle) { return ::sin(angle); }, z.im)};
}

// offset + ln(sum / base), for positive normal numbers or NaN. `excess` is sum - base to full
// precision, so a result near the offset keeps that precision too. The logarithm is k ln 2 + 2
// atanh(z), where 2^k is near the ratio and (1 + z) / (1 - z) is the ratio divided by 2^k.
template <typename V>
TORCH_EXT_INLINE V log_of_ratio(V sum, V base, V excess, V offset) {
  // A double's bits are close to its logarithm, which spares a second division.
  constexpr uint64_t kOneExponent = uint64_t{1} << 52;
  const V power = bit_cast<V>((bits_of(sum) - bits_of(base) + bits_of(1.5)) & -kOneExponent);
  const V k = exponent_of(power), near = base * power;
  const V z = select(power == 1.0, excess, sum - near) / (sum + near), w = z * z;
  const V series = polynomial(w, w * w, 2., 2. / 3, 2. / 5, 2. / 7, 2. / 9, 2. / 11, 2. / 13,
                              2. / 15, 2. / 17, 2. / 19, 2. / 21, 2. / 23);
  return multiply_add(k, splat<V>(kLn2High), offset) + multiply_add(z, series, k * kLn2Low);
}

// offset + ln(1 + excess / base). If excess and base are both zero, the result is the offset.
template <typename V>
TORCH_EXT_INLINE V log1p_of_ratio(V excess, V base, V offset) {
  base = larger(splat<V>(0x1p-500), base);
  return log_of_ratio(base + excess, base, excess, offset);
}
// re^2 + im^2, but at least 2^-1000, so that it is safe to divide by.
template <typename V>
TORCH_EXT_INLINE V squared_size(V re, V im) {
  return larger(splat<V>(0x1p-1000), multiply_add(re, re, im * im));
}
template <typename V>
TORCH_EXT_INLINE Complex<V> log1p_of_ratio(Complex<V> excess, Complex<V> base, Complex<V> offset) {
  const Complex<V> u =
      times_real(excess * Complex<V>{base.re, -base.im}, 1.0 / squared_size(base.re, base.im));
  const V twice = log_of_ratio(squared_size(1.0 + u.re, u.im), splat<V>(1),
                               multiply_add(u.re, 2.0 + u.re, u.im * u.im), splat<V>(0));
  const V angle =
      Lanes<V>::each([](double y, double x) { return ::atan2(y, x); }, u.im, 1.0 + u.re);
  return {multiply_add(twice, splat<V>(0.5), offset.re), offset.im + angle};
}

}  // namespace torch_ext
