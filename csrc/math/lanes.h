// The same mathematics runs on scalars (GPU) and on SIMD vectors (CPU). A "lane type" V is either;
// a lane is one element of a vector, and a scalar has one lane. Both have arithmetic, comparisons
// and `mask ? a : b`; Lanes<V> supplies the little that differs.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "math/portable.h"

namespace torch_ext {

// The scalar case. cpu/kernels/vector.h has the vector one.
template <typename V, typename = void>
struct Lanes {
  using Scalar = V;
  using Signed = int64_t;
  using Unsigned = uint64_t;

  static TORCH_EXT_INLINE V splat(Scalar value) { return value; }
  static TORCH_EXT_INLINE bool all(bool mask) { return mask; }
  static TORCH_EXT_INLINE V multiply_add(V a, V b, V c) { return ::fma(a, b, c); }
  static TORCH_EXT_INLINE V larger(V a, V b) { return a > b ? a : b; }
  static TORCH_EXT_INLINE V smaller(V a, V b) { return a < b ? a : b; }

  template <typename Function, typename... Arguments>
  static TORCH_EXT_INLINE V each(Function function, Arguments... arguments) {
    return function(arguments...);
  }
};

template <typename V>
using SignedLanes = typename Lanes<V>::Signed;
template <typename V>
using UnsignedLanes = typename Lanes<V>::Unsigned;

constexpr double kInfinity = __builtin_inf();

template <typename V>
TORCH_EXT_INLINE V splat(typename Lanes<V>::Scalar value) {
  return Lanes<V>::splat(value);
}

template <typename V>
TORCH_EXT_INLINE V multiply_add(V a, V b, V c) {
  return Lanes<V>::multiply_add(a, b, c);
}

// larger and smaller return b if either argument is NaN.
template <typename V>
TORCH_EXT_INLINE V larger(V a, V b) {
  return Lanes<V>::larger(a, b);
}
template <typename V>
TORCH_EXT_INLINE V smaller(V a, V b) {
  return Lanes<V>::smaller(a, b);
}

// NaN stays NaN.
template <typename V>
TORCH_EXT_INLINE V clamp(V x, double low, double high) {
  return smaller(splat<V>(high), larger(splat<V>(low), x));
}

template <typename Mask, typename V>
TORCH_EXT_INLINE V select(Mask mask, V yes, V no) {
  return mask ? yes : no;
}

template <typename V>
TORCH_EXT_INLINE UnsignedLanes<V> bits_of(V x) {
  return bit_cast<UnsignedLanes<V>>(x);
}

template <typename V>
TORCH_EXT_INLINE V magnitude(V x) {
  return bit_cast<V>(bits_of(x) & uint64_t{INT64_MAX});
}

template <typename V>
TORCH_EXT_INLINE V real_part(V x) {
  return x;
}

template <typename V>
TORCH_EXT_INLINE V times_real(V x, V factor) {
  return x * factor;
}

// A value is a lane type or a Complex of one. LaneOf<Value> is that lane type.
template <typename Value>
struct ValueTraits {
  using Lane = Value;
  static TORCH_EXT_INLINE Value constant(typename Lanes<Lane>::Scalar value) {
    return splat<Lane>(value);
  }
};

template <typename Value>
using LaneOf = typename ValueTraits<Value>::Lane;

template <typename Value>
constexpr bool kIsReal = std::is_same_v<Value, LaneOf<Value>>;

template <typename Value>
TORCH_EXT_INLINE Value constant(typename Lanes<LaneOf<Value>>::Scalar value) {
  return ValueTraits<Value>::constant(value);
}

}  // namespace torch_ext
