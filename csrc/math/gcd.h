// Euclid's algorithm without division.
//
// Replacing x by x - q * y keeps the gcd for any integer q, so q need only be near x / y. Here it
// is within 5.1% before rounding, which leaves |x - q * y| <= |y| / 2 + 0.051 |x|: every two steps
// take the larger magnitude below 0.56 of itself. A pair is finished once it holds a zero, and
// further steps leave it alone, so a group of pairs runs in lockstep with no masks.
//
// Steps get cheaper as values shrink, and a pair passes through only the stages that it needs:
//
//   uint64_t steps  ->  double steps (below 2^51)  ->  float steps (below 2^22)
//   uint32_t steps  ------------------------------->
//
// A stage takes magnitudes a and b, and leaves smaller ones with the same gcd. Where it finds the
// gcd itself, it ORs that into `found` and leaves two zeros. Each stage opens with one true
// floating-point division, which settles lopsided pairs such as (2^60, 6) at once.
#pragma once

#include "math/gcd/word.h"

// GCC unrolls these loops by itself, and would apply a pragma to the enclosing loop as well.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define TORCH_EXT_EACH_PAIR(i) _Pragma("unroll") for (int i = 0; i < kPairs; ++i)
#else
#define TORCH_EXT_EACH_PAIR(i) for (int i = 0; i < kPairs; ++i)
#endif

namespace torch_ext {

// Floating-point steps are exact, with or without a fused multiply-add, up to 2^kExactBits.
template <typename U>
constexpr int kExactBits = Words<U>::kFractionBits - 1;

template <typename U>
TORCH_EXT_INLINE bool is_below(U x, int bits) {
  return Words<U>::lacks(x, ~typename Words<U>::Word{0} << bits);
}

// 1 / y within 5.1%: a float's bits are nearly linear in its logarithm. Zero gives a finite value.
template <typename U>
TORCH_EXT_INLINE FloatOf<U> rough_reciprocal(FloatOf<U> y) {
  using Word = typename Words<U>::Word;
  constexpr Word kTwiceOne = Word(sizeof(Word) == 4 ? 0x7EF311C7 : 0x7FDE623822FC16E6);
  return bit_cast<FloatOf<U>>(kTwiceOne - bit_cast<U>(y));
}

template <typename U, int kPairs>
TORCH_EXT_INLINE bool all_finished(const FloatOf<U> (&x)[kPairs], const FloatOf<U> (&y)[kPairs]) {
  U all_bits{};
  TORCH_EXT_EACH_PAIR(i) all_bits |= bit_cast<U>(x[i] * y[i]);
  return Words<U>::lacks(all_bits, ~typename Words<U>::Word{0} >> 1);
}

// The integer stage. Leaves magnitudes of at most 2^kExactBits<U>.
template <typename U, int kPairs>
TORCH_EXT_INLINE void shrink_as_integers(U (&a)[kPairs], U (&b)[kPairs], U (&found)[kPairs]) {
  using W = Words<U>;
  using F = FloatOf<U>;
  // Short loops keep independent instructions close, where a processor's scheduler sees them.
  U x[kPairs], y[kPairs];  // Signed, once each has had its first step.
  F near_x[kPairs], near_y[kPairs], quotient[kPairs];
  TORCH_EXT_EACH_PAIR(i) {
    const U large = a[i] > b[i] ? a[i] : b[i], small = a[i] ^ b[i] ^ large;
    // Only a pair with a zero or with equal values can have a gcd beyond the signed range.
    const auto is_plain = (small == 0) | (small == large);
    found[i] |= is_plain ? large : U{};
    x[i] = is_plain ? U{} : large;
    y[i] = is_plain ? U{} : small;
  }
  TORCH_EXT_EACH_PAIR(i) {
    near_y[i] = W::from_unsigned(y[i]);
    // A quotient is out of the signed range only for y <= 1, and then any quotient will do.
    quotient[i] = W::from_unsigned(x[i]) / near_y[i];
  }
  U all_bits{};
  TORCH_EXT_EACH_PAIR(i) {
    x[i] -= W::nearest(quotient[i]) * y[i];
    a[i] = absolute(x[i]);
    b[i] = y[i];
    all_bits |= a[i] | b[i];
  }
  if (is_below(all_bits, kExactBits<U>)) return;

  constexpr auto kBound = typename W::Word{1} << kExactBits<U>;
  TORCH_EXT_EACH_PAIR(i) near_x[i] = W::from_signed(x[i]);
  do {
    if (all_finished<U>(near_x, near_y)) {
      TORCH_EXT_EACH_PAIR(i) {
        found[i] |= absolute(U(x[i] + y[i]));
        a[i] = b[i] = U{};
      }
      return;
    }
    U q[kPairs];
    TORCH_EXT_EACH_PAIR(i) q[i] = W::nearest(near_y[i] * rough_reciprocal<U>(near_x[i]));
    TORCH_EXT_EACH_PAIR(i) y[i] -= q[i] * x[i];
    TORCH_EXT_EACH_PAIR(i) near_y[i] = W::from_signed(y[i]);
    TORCH_EXT_EACH_PAIR(i) q[i] = W::nearest(near_x[i] * rough_reciprocal<U>(near_y[i]));
    TORCH_EXT_EACH_PAIR(i) x[i] -= q[i] * y[i];
    TORCH_EXT_EACH_PAIR(i) near_x[i] = W::from_signed(x[i]);
    all_bits = U{};
    TORCH_EXT_EACH_PAIR(i) all_bits |= (x[i] + kBound) | (y[i] + kBound);
  } while (!is_below(all_bits, kExactBits<U> + 1));
  TORCH_EXT_EACH_PAIR(i) {
    a[i] = absolute(x[i]);
    b[i] = absolute(y[i]);
  }
}

// The floating-point stages, for magnitudes of at most 2^kExactBits<U>. The float stage finishes
// every pair; the double stage stops where the float stage can take over.
template <typename U, int kPairs>
TORCH_EXT_INLINE void shrink_as_floats(U (&a)[kPairs], U (&b)[kPairs], U (&found)[kPairs]) {
  using W = Words<U>;
  using F = FloatOf<U>;
  using Real = typename W::Real;
  using Word = typename W::Word;
  constexpr bool kFinishes = W::kBits == 32;
  // Values are held as multiples of kUnit, which is small enough to keep x times the reciprocal of
  // zero finite. In doubles, it also makes kLarge the bit that is set from 2^22 units up.
  constexpr Real kUnit = two_to<Real>(kFinishes ? -40 : -117);
  constexpr Real kNegligible = kUnit / W::kModulus;
  constexpr Word kLarge = Word{32} << W::kFractionBits;
  // Adding this rounds any quotient above -1.5 * 2^kExactBits to an integer.
  constexpr Real kRounder = Real(1.75) * W::kIntegral;
  constexpr Real kOrigin = kUnit * W::kIntegral;
  const U origin = bit_cast<U>(splat<F>(kOrigin));
  const auto to_word = [origin](F x) {
    return bit_cast<U>(bit_cast<F>(bit_cast<U>(x) & (~Word{0} >> 1)) + kOrigin) - origin;
  };
  const auto step = [](F x, F y) {
    const F rounded = multiply_add(x, rough_reciprocal<U>(y), splat<F>(kRounder));
    return multiply_add(kRounder - rounded, y, x);
  };

  F x[kPairs], y[kPairs];
  TORCH_EXT_EACH_PAIR(i) {
    const F first = bit_cast<F>(a[i] | origin) - kOrigin;
    const F second = bit_cast<F>(b[i] | origin) - kOrigin;
    const F large = larger(first, second);
    y[i] = smaller(first, second);
    const F rounded = large / (y[i] + kNegligible) + kRounder;
    x[i] = multiply_add(kRounder - rounded, y[i], large);
  }
  while (!all_finished<U>(x, y)) {
    if constexpr (!kFinishes) {
      U all_bits{};
      TORCH_EXT_EACH_PAIR(i) all_bits |= bit_cast<U>(x[i] + y[i]) | bit_cast<U>(x[i] - y[i]);
      if (W::lacks(all_bits, kLarge)) {
        TORCH_EXT_EACH_PAIR(i) a[i] = to_word(x[i]), b[i] = to_word(y[i]);
        return;
      }
    }
    TORCH_EXT_EACH_PAIR(i) y[i] = step(y[i], x[i]);
    TORCH_EXT_EACH_PAIR(i) x[i] = step(x[i], y[i]);
  }
  TORCH_EXT_EACH_PAIR(i) {
    found[i] |= to_word(x[i] + y[i]);
    a[i] = b[i] = U{};
  }
}

// Leaves magnitudes of at most 2^22, skipping the stages that the group does not need.
template <typename U, int kPairs>
TORCH_EXT_INLINE void shrink_for_floats(U (&a)[kPairs], U (&b)[kPairs], U (&found)[kPairs]) {
  const auto all_below = [&](int bits) {
    U all_bits{};
    TORCH_EXT_EACH_PAIR(i) all_bits |= a[i] | b[i];
    return is_below(all_bits, bits);
  };
  if (!all_below(kExactBits<U>)) shrink_as_integers(a, b, found);
  if constexpr (Words<U>::kBits == 64) {
    if (!all_below(kExactBits<uint32_t>)) shrink_as_floats(a, b, found);
  }
}

// The whole algorithm on scalar magnitudes. Several pairs at once hide the latency of a step.
template <typename U, int kPairs>
TORCH_EXT_INLINE void gcd_of(const U (&a)[kPairs], const U (&b)[kPairs], U (&gcd)[kPairs]) {
  U x[kPairs], y[kPairs];
  TORCH_EXT_EACH_PAIR(i) x[i] = a[i], y[i] = b[i], gcd[i] = 0;
  shrink_for_floats(x, y, gcd);
  uint32_t small_x[kPairs], small_y[kPairs], found[kPairs] = {};
  TORCH_EXT_EACH_PAIR(i) small_x[i] = uint32_t(x[i]), small_y[i] = uint32_t(y[i]);
  shrink_as_floats(small_x, small_y, found);
  TORCH_EXT_EACH_PAIR(i) gcd[i] |= found[i];
}

// a / divisor, where the remainder is known to be zero; 0 / 0 is 0.
template <typename U>
TORCH_EXT_INLINE U exact_quotient(U a, U divisor) {
  using W = Words<U>;
  using F = FloatOf<U>;
  const F near_divisor = larger(W::from_unsigned(divisor), splat<F>(1));
  const U estimate = W::nearest(W::from_unsigned(a) / near_divisor);
  if (is_below(a, kExactBits<U>)) return estimate;
  const U correction = W::nearest(W::from_signed(a - estimate * divisor) / near_divisor);
  return divisor == 1 ? a : estimate + correction;
}

// The lcm of two magnitudes, from their gcd. Sets bits of `wrapped` where it does not fit U.
template <typename U>
TORCH_EXT_INLINE U lcm_of(U a, U b, U gcd, U& wrapped) {
  using W = Words<U>;
  constexpr auto kHalfModulus = W::kModulus / 2;
  const U factor = exact_quotient(a, gcd), product = factor * b;
  const auto lost = W::from_unsigned(factor) * W::from_unsigned(b) - W::from_unsigned(product);
  wrapped |= lost > kHalfModulus ? ~U{} : U{};
  return product;
}

// Sign-extending first gives the most negative value its true magnitude.
template <typename U, typename T>
TORCH_EXT_INLINE U magnitude_of(T value) {
  return std::is_signed_v<T> ? absolute(static_cast<U>(value)) : static_cast<U>(value);
}

}  // namespace torch_ext
