#pragma once

#include "math/scaled.h"
#include "math/scan/sum.h"

namespace torch_ext {

// With four more factors, even floats, and a settled prefix, a product that stays plain is still a
// normal double.
constexpr double kFactorBound = 0x1p48;
constexpr double kSettledBound = 0x1p128;

// The range reaches further down for the sake of small probabilities. A complex number needs that
// room for its smaller part.
template <typename Value>
TORCH_EXT_INLINE auto is_plain_product(Value x) {
  return is_zero_or_within(x, kIsReal<Value> ? 0x1p-320 : 1 / kSettledBound, kSettledBound);
}

template <typename Value>
struct Product : ScanOperator<Value> {
  using typename Product::ScanOperator::Inputs;
  using typename Product::ScanOperator::Position;
  static constexpr int kCost = 2;
  static constexpr bool kHasPlainCase = true;
  static constexpr bool kFloatsArePlain = true;

  using State = Scaled<Value>;

  static TORCH_EXT_INLINE State identity() { return State::plain(constant<Value>(1)); }
  template <bool kPlain>
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) {
    return kPlain ? State::plain(x[0]) : State::plain(x[0]).rescaled(kFactorBound);
  }
  static TORCH_EXT_INLINE State combine(State first, State then) { return first * then; }
  static TORCH_EXT_INLINE State settle(State state) { return state.rescaled(kSettledBound); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return state.value(); }

  static TORCH_EXT_INLINE auto is_plain(const Inputs& x) { return is_moderate(x[0], kFactorBound); }
  static TORCH_EXT_INLINE auto stays_plain(State state) { return is_plain_product(state.mantissa); }
  static TORCH_EXT_INLINE Value compress(State state) { return state.mantissa; }
  static TORCH_EXT_INLINE State expand(Value mantissa) { return State::plain(mantissa); }
};

// Wraps, as torch's does.
template <typename Value>
struct IntegerProduct : Sum<Value> {
  using typename Sum<Value>::State;
  static constexpr int kCost = 3;

  static TORCH_EXT_INLINE State identity() { return {constant<Value>(1)}; }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.total * then.total};
  }
};

}  // namespace torch_ext
