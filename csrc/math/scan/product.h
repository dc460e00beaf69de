#pragma once

#include "math/scaled.h"
#include "math/scan/sum.h"

namespace torch_ext {

// A mantissa's magnitude is zero or in [1 / bound, bound]. The bound is kFactorBound for an
// element, and kStateBound for a normalized state.
constexpr double kFactorBound = 0x1p48;
constexpr double kStateBound = 0x1p128;

// The state has a separate exponent, so a group of factors cannot overflow or underflow.
template <typename Value>
struct Product : ScanOperator<Value> {
  using typename Product::ScanOperator::Inputs;
  using typename Product::ScanOperator::Position;
  using State = Unbounded<Value>;
  static constexpr bool kTakesInitial = true;

  static TORCH_EXT_INLINE State identity() { return unscaled(constant<Value>(1)); }
  static TORCH_EXT_INLINE State start(Value x) { return scaled(x, kFactorBound); }
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) { return start(x[0]); }
  template <typename First = State, typename Then = State>
  static TORCH_EXT_INLINE First combine(First first, Then then) {
    return first * then;
  }
  static TORCH_EXT_INLINE State normalize(State state) { return rescaled(state, kStateBound); }
  static TORCH_EXT_INLINE Value final_value(State state) { return rounded(state); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return rounded(state); }
};

// Wraps on overflow, as torch.cumprod does.
template <typename Value>
struct IntegerProduct : Sum<Value> {
  using typename Sum<Value>::State;

  static TORCH_EXT_INLINE State identity() { return {constant<Value>(1)}; }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.total * then.total};
  }
};

}  // namespace torch_ext
