// Division by a number that the host knows, as a multiplication (Granlund and Montgomery, 1994).
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/vendor.h"
#include "math/portable.h"

namespace torch_ext::gpu {

// Signed is int32_t or int64_t. Divisors are positive and dividends are not negative.
template <typename Signed>
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(Signed value) : value_(value), multiplier_(1), shift_(0) {
    using Wide = std::conditional_t<sizeof(Signed) == 4, uint64_t, __uint128_t>;
    if (value == 1) return;
    shift_ = 64 - __builtin_clzll(value - 1);
    multiplier_ += Unsigned((((Wide{1} << shift_) - value) << (8 * sizeof(Signed))) / value);
  }

  TORCH_EXT_HOST_DEVICE Signed value() const { return value_; }

  TORCH_EXT_DEVICE Signed quotient(Signed n) const {
    return (multiply_high(Unsigned(n), multiplier_) + n) >> shift_;
  }

  // Returns the remainder, and leaves the quotient in n.
  TORCH_EXT_DEVICE Signed split(Signed& n) const {
    const Signed whole = n;
    n = quotient(whole);
    return whole - n * value_;
  }

 private:
  using Unsigned = std::make_unsigned_t<Signed>;

  Signed value_;
  Unsigned multiplier_;
  int shift_;
};

}  // namespace torch_ext::gpu
