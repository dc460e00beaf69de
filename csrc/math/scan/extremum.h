#pragma once

#include <type_traits>

#include "math/scan/operator.h"

namespace torch_ext {

// The running maximum and its position, over doubles or int64. As in torch, the later of two
// equal values wins, and NaN beats every number.
template <typename Value>
struct Extremum : ScanOperator<Value> {
  using typename Extremum::ScanOperator::Inputs;
  using typename Extremum::ScanOperator::Position;
  static constexpr bool kWritesPositions = true;

  // Bits to invert on the way in and out. The sign of a float, or all of an integer, turns the
  // maximum into the minimum; the top bit orders uint64.
  uint64_t inverted;

  struct State {
    Value best;
    Position position;
  };

  static TORCH_EXT_INLINE State identity() {
    if constexpr (std::is_integral_v<typename Lanes<Value>::Scalar>) {
      return {splat<Value>(INT64_MIN), splat<Position>(0)};
    } else {
      return {splat<Value>(-kInfinity), splat<Position>(0)};
    }
  }
  template <bool kPlain>
  TORCH_EXT_INLINE State lift(const Inputs& x, Position position) const {
    return {bit_cast<Value>(bits_of(x[0]) ^ inverted), position};
  }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    const auto later = (then.best >= first.best) | (then.best != then.best);
    return {select(later, then.best, first.best), select(later, then.position, first.position)};
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs&) const {
    return bit_cast<Value>(bits_of(state.best) ^ inverted);
  }
};

// The derivative of Extremum, run exclusive and the other way. From inputs (g, is_record), each
// record gets the sum of g over the positions that it holds. Unlike a scatter, it has one order.
template <typename Value>
struct RecordSum : ScanOperator<Value, 2> {
  using typename RecordSum::ScanOperator::Inputs;
  using typename RecordSum::ScanOperator::Position;

  struct State {
    Value sum, records;
  };

  static TORCH_EXT_INLINE State identity() { return {splat<Value>(0), splat<Value>(0)}; }
  template <bool kPlain>
  static TORCH_EXT_INLINE State lift(const Inputs& in, Position) {
    return {select(in[1] == 0.0, in[0], splat<Value>(0)), in[1]};
  }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {select(then.records == 0.0, first.sum, splat<Value>(0)) + then.sum,
            first.records + then.records};
  }
  static TORCH_EXT_INLINE Value project(State state, const Inputs& in) {
    return select(in[1] == 0.0, splat<Value>(0), state.sum + in[0]);
  }
};

}  // namespace torch_ext
