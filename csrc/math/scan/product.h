#pragma once

#include "math/scaled.h"
#include "math/scan/sum.h"

namespace torch_ext {

// The mantissas of an element, and of a normalized state, are zero or within these factors of one.
constexpr double kFactorBound = 0x1p48;
constexpr double kStateBound = 0x1p128;

// The state has a separate exponent, so a group of factors cannot overflow or underflow.
template <typename Value>
struct Product : ScanOperator<Value> {
  using typename Product::ScanOperator::Inputs;
  using typename Product::ScanOperator::Position;

  using State = Scaled<Value>;

  static TORCH_EXT_INLINE State identity() { return State::plain(constant<Value>(1)); }
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) {
    return State::plain(x[0]).rescaled(kFactorBound);
  }
  static TORCH_EXT_INLINE State combine(State first, State then) { return first * then; }
  static TORCH_EXT_INLINE State normalize(State state) { return state.rescaled(kStateBound); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return state.value(); }
};

// Wraps, as torch's does.
template <typename Value>
struct IntegerProduct : Sum<Value> {
  using typename Sum<Value>::State;

  static TORCH_EXT_INLINE State identity() { return {constant<Value>(1)}; }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.total * then.total};
  }
};

}  // namespace torch_ext
