// Complex numbers over any lane type, with overloads of the functions in lanes.h.
#pragma once

#include "math/lanes.h"

namespace torch_ext {

template <typename V>
struct Complex {
  V re, im;

  friend TORCH_EXT_INLINE Complex operator+(Complex a, Complex b) {
    return {a.re + b.re, a.im + b.im};
  }
  friend TORCH_EXT_INLINE Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend TORCH_EXT_INLINE Complex operator*(Complex a, Complex b) {
    return {multiply_add(a.re, b.re, -(a.im * b.im)), multiply_add(a.re, b.im, a.im * b.re)};
  }
};

template <typename V>
struct ValueTraits<Complex<V>> {
  using Lane = V;
  static TORCH_EXT_INLINE Complex<V> constant(typename Lanes<V>::Scalar value) {
    return {splat<V>(value), splat<V>(0)};
  }
};

template <typename V>
TORCH_EXT_INLINE Complex<V> multiply_add(Complex<V> a, Complex<V> b, Complex<V> c) {
  return {multiply_add(a.re, b.re, multiply_add(-a.im, b.im, c.re)),
          multiply_add(a.re, b.im, multiply_add(a.im, b.re, c.im))};
}

template <typename Mask, typename V>
TORCH_EXT_INLINE Complex<V> select(Mask mask, Complex<V> yes, Complex<V> no) {
  return {mask ? yes.re : no.re, mask ? yes.im : no.im};
}

// The larger of |re| and |im|, which is all that range checks need. NaN if either is NaN.
template <typename V>
TORCH_EXT_INLINE V magnitude(Complex<V> z) {
  return select(z.re != z.re, z.re, larger(magnitude(z.re), magnitude(z.im)));
}

template <typename V>
TORCH_EXT_INLINE V real_part(Complex<V> z) {
  return z.re;
}

template <typename V>
TORCH_EXT_INLINE Complex<V> times_real(Complex<V> z, V factor) {
  return {z.re * factor, z.im * factor};
}

}  // namespace torch_ext
