// The numbers that sums, products and recurrences are held in during a run's float32 loop.
//
// A result is "ordinary" if float32 has lost no more of it than a rounding. One that is not is
// thrown away, and its step is taken again in float64.
#pragma once

#include "cuda/vendor.h"
#include "math/scaled.h"

namespace torch_ext::gpu {

// Between these, a float has room for one more sum, and for the rounding error of a product.
constexpr float kLeastOrdinary = 0x1p-100f, kMostOrdinary = 0x1p100f;

TORCH_EXT_DEVICE bool is_ordinary_size(float x) {
  return (::fabsf(x) <= kMostOrdinary) & ((::fabsf(x) >= kLeastOrdinary) | (x == 0));
}

// Terms are added apart from the prefix, so that a large prefix does not swallow small ones.
struct SplitSum {
  float prefix, terms;

  static TORCH_EXT_DEVICE SplitSum of(double x) { return {float(x), float(x - float(x))}; }
  TORCH_EXT_DEVICE bool is_ordinary() const { return ::fabsf(terms) <= kMostOrdinary; }

  friend TORCH_EXT_DEVICE SplitSum operator+(SplitSum sum, float x) {
    return {sum.prefix, sum.terms + x};
  }
};

// A recurrence's multiplier, as high + low. `low` is zero unless the gate was a double, as a Python
// number is.
struct Gate {
  float high, low;

  static TORCH_EXT_DEVICE Gate of(float x) { return {x, 0}; }
  static TORCH_EXT_DEVICE Gate of(double x) {
    const auto high = float(x);
    // A NaN makes the step that takes it not ordinary.
    const bool underflows = ::fabsf(high) < kLeastOrdinary && bits_of(x) << 1 != 0;
    return {underflows ? __builtin_nanf("") : high, float(x - high)};
  }
};

// A float that notices overflow and underflow.
struct CheckedFloat {
  float value;
  bool is_ordinary = true;

  friend TORCH_EXT_DEVICE CheckedFloat operator*(Gate gate, CheckedFloat x) {
    const float product = gate.high * x.value;
    const bool underflows = (::fabsf(product) < 0x1p-126f) & (gate.high != 0) & (x.value != 0);
    return {product, bool(x.is_ordinary & !underflows)};
  }
  friend TORCH_EXT_DEVICE CheckedFloat operator+(CheckedFloat a, CheckedFloat b) {
    const float sum = a.value + b.value;
    return {sum, bool(a.is_ordinary & b.is_ordinary & (::fabsf(sum) <= kMostOrdinary))};
  }
};

// (mantissa + error) * 4^exponent: the float32 form of Scaled (math/scaled.h). `error` gathers what
// the multiplications have rounded away; without it, a line's error would grow with the number of
// its runs. Where nothing reads it, the compiler leaves it out.
struct ScaledFloat {
  float mantissa, error = 0;
  int exponent = 0;
  bool is_ordinary = true;

  static TORCH_EXT_DEVICE ScaledFloat of(float x) { return {x}; }

  // x * 2^shift, with integer instructions alone. The mantissa is zero or from 1 to 4, and a
  // subnormal gives zero.
  static TORCH_EXT_DEVICE ScaledFloat of(double x, int shift = 0) {
    const uint64_t bits = bits_of(x);
    const auto high = uint32_t(bits >> 32);
    const int field = high >> 20 & 0x7ff, power = field - 1023 + shift;
    // Rounding may carry into the mantissa's own exponent.
    const uint32_t fraction = ((uint32_t(bits >> 28) & 0xffffff) + 1) >> 1;
    const uint32_t size = field == 0 ? 0 : kOne + ((power & 1) << 23) + fraction;
    return {bit_cast<float>(size | (high & kSign)), 0, power >> 1, field != 0x7ff};
  }

  // Clamping the exponent loses nothing: from 2^20, no run brings it back to the range of doubles.
  static TORCH_EXT_DEVICE ScaledFloat of(Scaled<double> x) {
    return of(x.mantissa, int(clamp(x.exponent, -0x1p20, 0x1p20)));
  }

  template <bool kWithError>
  TORCH_EXT_DEVICE Scaled<double> widened() const {
    // Adding a zero error would turn a mantissa of -0 into +0.
    return {kWithError && error != 0 ? double{mantissa} + error : mantissa, double(2 * exponent)};
  }

  // For a mantissa of ordinary size.
  TORCH_EXT_DEVICE float to_float() const {
    const float half_way = two_to(exponent < -126 ? -126 : exponent > 127 ? 127 : exponent);
    return mantissa * half_way * half_way;
  }

  // The reverse of of(double), and likewise without float64 arithmetic.
  TORCH_EXT_DEVICE double to_double() const {
    const auto bits = bit_cast<uint32_t>(mantissa);
    const int field = 2 * exponent + int(bits >> 23 & 0xff) + (1023 - 127);
    const uint64_t size = mantissa == 0 || field <= 0 ? 0
                          : field >= 0x7ff ? uint64_t{0x7ff} << 52
                                           : uint64_t(field) << 52 | uint64_t(bits << 9) << 20;
    return bit_cast<double>(size | uint64_t(bits & kSign) << 32);
  }

  friend TORCH_EXT_DEVICE ScaledFloat operator*(ScaledFloat x, float factor) {
    return x.times(factor, x.error * factor);
  }
  friend TORCH_EXT_DEVICE ScaledFloat operator*(ScaledFloat x, Gate gate) {
    return x.times(gate.high, ::fmaf(x.mantissa, gate.low, x.error * gate.high));
  }

 private:
  static constexpr uint32_t kSign = 0x80000000, kOne = 0x3f800000;

  static TORCH_EXT_DEVICE float two_to(int k) { return bit_cast<float>(uint32_t(k + 127) << 23); }

  // Brings the product's mantissa back to between 1/2 and 2, by an even power of two.
  TORCH_EXT_DEVICE ScaledFloat times(float factor, float carried_error) const {
    const float product = mantissa * factor;
    const uint32_t even_field = bit_cast<uint32_t>(product) & 0x7f000000;
    const auto scale = bit_cast<float>((253 << 23) - even_field);
    return {product * scale, (::fmaf(mantissa, factor, -product) + carried_error) * scale,
            exponent + int(even_field >> 24) - 63, is_ordinary_size(factor)};
  }
};

}  // namespace torch_ext::gpu
