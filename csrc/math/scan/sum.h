#pragma once

#include "math/scan/operator.h"

namespace torch_ext {

// For wrapping integers, and for floats whose accumulator has a wider range than they do.
template <typename Value>
struct Sum : ScanOperator<Value> {
  using typename Sum::ScanOperator::Inputs;
  using typename Sum::ScanOperator::Position;
  static constexpr bool kTakesInitial = true;

  struct State {
    Value total;
  };

  static TORCH_EXT_INLINE State identity() { return {constant<Value>(0)}; }
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) { return {x[0]}; }
  template <typename First = State, typename Then = State>
  static TORCH_EXT_INLINE First combine(First first, Then then) {
    return {first.total + then.total};
  }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return state.total; }
  static TORCH_EXT_INLINE State start(Value initial) { return {initial}; }
  static TORCH_EXT_INLINE Value final_value(State state) { return state.total; }
};

// For doubles, which have no wider type. Huge terms are summed apart and scaled down, so that a
// group of them cannot overflow where the running total does not.
template <typename Value>
struct DoubleSum : ScanOperator<Value> {
  using typename DoubleSum::ScanOperator::Inputs;
  using typename DoubleSum::ScanOperator::Position;
  using V = LaneOf<Value>;
  static constexpr bool kTakesInitial = true;
  static constexpr double kHuge = 0x1p960;

  static constexpr bool accepts(DType result) {
    return result == (kIsReal<Value> ? DType::Float64 : DType::Complex128);
  }

  struct State {
    Value ordinary, huge;
  };

  static TORCH_EXT_INLINE State identity() { return {constant<Value>(0), constant<Value>(0)}; }
  static TORCH_EXT_INLINE State start(Value x) { return {ordinary_part(x), huge_part(x)}; }
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) { return start(x[0]); }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.ordinary + then.ordinary, first.huge + then.huge};
  }
  static TORCH_EXT_INLINE Value final_value(State state) {
    return state.ordinary + times_real(state.huge, splat<V>(0x1p64));
  }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return final_value(state); }
  // Merges the two parts once their total is no longer huge, so that later terms still count.
  static TORCH_EXT_INLINE State normalize(State state) {
    if (Lanes<V>::all(magnitude(state.huge) == 0.0)) return state;
    const Value total = final_value(state);
    const auto merges = magnitude(total) < kHuge;
    return {select(merges, total, state.ordinary), select(merges, constant<Value>(0), state.huge)};
  }

 private:
  static TORCH_EXT_INLINE V ordinary_part(V x) {
    return select(magnitude(x) < kHuge, x, splat<V>(-0.0));
  }
  static TORCH_EXT_INLINE V huge_part(V x) {
    return select(magnitude(x) < kHuge, splat<V>(-0.0), x) * 0x1p-64;
  }
  static TORCH_EXT_INLINE Complex<V> ordinary_part(Complex<V> z) {
    return {ordinary_part(z.re), ordinary_part(z.im)};
  }
  static TORCH_EXT_INLINE Complex<V> huge_part(Complex<V> z) {
    return {huge_part(z.re), huge_part(z.im)};
  }
};

// Adds int64 lengths. Every output is -1 from the first negative length on, or once the total
// passes `limit`.
template <typename Value>
struct CheckedSum : Sum<Value> {
  using typename Sum<Value>::Inputs;
  using typename Sum<Value>::State;

  int64_t limit;

  void configure(const ScanFunction& function) {
    limit = function.dtype == DType::Int32 ? INT32_MAX : INT64_MAX;
  }

  static TORCH_EXT_INLINE State combine(State first, State then) {
    // A total that has gone negative stays so.
    const auto a = bits_of(first.total), b = bits_of(then.total);
    return {bit_cast<Value>((a + b) | ((a | b) & uint64_t{1} << 63))};
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs&) const { return final_value(state); }
  TORCH_EXT_INLINE Value final_value(State state) const {
    return select(bits_of(state.total) > static_cast<uint64_t>(limit), splat<Value>(-1),
                  state.total);
  }
};

}  // namespace torch_ext
