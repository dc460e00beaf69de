// A "word" U is uint32_t or uint64_t, or a CPU vector of either. gcd keeps exact values in words,
// and estimates their quotients in the floating-point type of the same width.
#pragma once

#include <cstdint>
#include <type_traits>

#include "math/lanes.h"

namespace torch_ext {

template <typename Real>
TORCH_EXT_HOST_DEVICE constexpr Real two_to(int exponent) {
  Real power = 1;
  for (int i = 0; i < exponent; ++i) power *= 2;
  for (int i = 0; i > exponent; --i) power /= 2;
  return power;
}

template <typename Word>
struct WordFormat {
  static constexpr int kBits = 8 * sizeof(Word);
  using Real = std::conditional_t<kBits == 32, float, double>;
  static constexpr int kFractionBits = kBits == 32 ? 23 : 52;
  // Between kIntegral and 2 * kIntegral, the representable values are exactly the integers.
  static constexpr Real kIntegral = two_to<Real>(kFractionBits);
  static constexpr Real kModulus = two_to<Real>(kBits);
};

// The integer nearest to x, modulo 2^bits, from additions alone. Adding a large constant rounds
// away the bits below its last place, and leaves the rest in the low bits of the sum.
template <typename U, typename Format, typename F>
TORCH_EXT_INLINE U nearest_by_halves(F x) {
  using Real = typename Format::Real;
  constexpr int kHalf = Format::kBits / 2;
  constexpr Real kLow = Real(1.5) * Format::kIntegral, kHigh = kLow * two_to<Real>(kHalf);
  const F high = x + kHigh;
  const F low = x + ((kHigh + kLow) - high);
  return (bit_cast<U>(high) << kHalf) + bit_cast<U>(low) - bit_cast<U>(splat<F>(kLow));
}

// The scalar case. cpu/kernels/gcd_words.h has the vector one.
template <typename U, typename = void>
struct Words : WordFormat<U> {
  using Word = U;
  using Signed = std::make_signed_t<U>;
  using Float = typename WordFormat<U>::Real;

  static TORCH_EXT_INLINE Float from_signed(U x) { return static_cast<Float>(Signed(x)); }
  static TORCH_EXT_INLINE Float from_unsigned(U x) { return static_cast<Float>(x); }

  // The integer nearest to x. Outside the signed range, the result may wrap, saturate or be the
  // most negative value.
  static TORCH_EXT_INLINE U nearest(Float x) { return nearest_by_halves<U, WordFormat<U>>(x); }

  // Whether no lane of x has any of these bits.
  static TORCH_EXT_INLINE bool lacks(U x, Word bits) { return (x & bits) == 0; }
};

template <typename U>
using FloatOf = typename Words<U>::Float;

// The absolute value of x read as signed.
template <typename U>
TORCH_EXT_INLINE U absolute(U x) {
  return bit_cast<typename Words<U>::Signed>(x) < 0 ? U{} - x : x;
}

}  // namespace torch_ext
