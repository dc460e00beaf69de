#pragma once

#include "math/scan/operator.h"

namespace torch_ext {

// The running maximum and its position, over doubles or int64. As in torch, the later of two
// equal values wins, and NaN beats every number.
template <typename Value>
struct Extremum : ScanOperator<Value> {
  using typename Extremum::ScanOperator::Inputs;
  using typename Extremum::ScanOperator::Position;
  static constexpr bool kIsExact = true;
  static constexpr bool kWritesPositions = true;

  // Bits that are flipped in each input and output. Flipping a float's sign, or every bit of an
  // integer, turns the maximum into the minimum. Flipping the top bit lets uint64 compare as int64.
  uint64_t inverted;

  void configure(const ScanFunction& function) {
    constexpr uint64_t kTopBit = uint64_t{1} << 63;
    inverted = function.kind != ScanKind::Minimum ? 0
               : Extremum::kIsInteger             ? ~uint64_t{0}
                                                  : kTopBit;
    if (function.dtype == DType::UInt64) inverted ^= kTopBit;
  }

  struct State {
    Value best;
    Position position;
  };

  static TORCH_EXT_INLINE State identity() {
    if constexpr (Extremum::kIsInteger) {
      return {splat<Value>(INT64_MIN), splat<Position>(0)};
    } else {
      return {splat<Value>(-kInfinity), splat<Position>(0)};
    }
  }
  TORCH_EXT_INLINE State lift(const Inputs& x, Position position) const {
    return {bit_cast<Value>(bits_of(x[0]) ^ inverted), position};
  }
  template <typename First = State, typename Then = State>
  static TORCH_EXT_INLINE First combine(First first, Then then) {
    const auto later = (then.best >= first.best) | (then.best != then.best);
    return {select(later, then.best, first.best), select(later, then.position, first.position)};
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs&) const {
    return bit_cast<Value>(bits_of(state.best) ^ inverted);
  }
};

// The gradient of Extremum, scanned in the opposite direction. The inputs are the output's gradient
// g and Extremum's indices. A "record" is a position that is its own index. It gets the sum of g
// over the run of positions with that index, and the others get zero. Unlike a scatter, this adds
// in a fixed order.
template <typename Value>
struct RecordSum : ScanOperator<Value, 2> {
  using typename RecordSum::ScanOperator::Inputs;
  using typename RecordSum::ScanOperator::Position;

  // Describes the latest run. Indices are monotonic, so states with equal ones belong to one run.
  struct State {
    Value sum, index, position;
  };

  static TORCH_EXT_INLINE State identity() {
    return {splat<Value>(0), splat<Value>(-1), splat<Value>(0)};
  }
  static TORCH_EXT_INLINE State lift(const Inputs& in, Position position) {
    return {in[0], in[1], bit_cast<Value>(bits_of(position) | bits_of(0x1p52)) - 0x1p52};
  }
  template <typename First = State, typename Then = State>
  static TORCH_EXT_INLINE First combine(First first, Then then) {
    const auto is_identity = then.index < 0;
    return {select(is_identity | (then.index == first.index), first.sum, decltype(then.sum){}) +
                then.sum,
            select(is_identity, first.index, then.index),
            select(is_identity, first.position, then.position)};
  }
  template <typename Shown = State>
  static TORCH_EXT_INLINE auto project(Shown state, const Inputs&) {
    return select(state.index == state.position, state.sum, decltype(state.sum){});
  }
};

}  // namespace torch_ext
