#pragma once

#include "math/scan/product.h"

namespace torch_ext {

// The function h -> gate * h + term.
template <typename Gate, typename Term = Gate>
struct Affine {
  Gate gate;
  Term term;

  template <typename Then = Affine>
  TORCH_EXT_INLINE Affine followed_by(Then then) const {
    return {gate * then.gate, then.gate * term + then.term};
  }
};

// Affine for real numbers, where a gate may be infinite. Such a gate does not distribute over a
// sum: inf * (1 + 0) is inf, but inf * 1 + inf * 0 is NaN. So the affine part covers only the steps
// before the first infinite gate, and from there on only the sign of its result matters.
template <typename V>
struct RealAffine : Affine<Scaled<V>> {
  using Finite = Affine<Scaled<V>>;

  // The output if the affine part's result is positive, and if it is negative. Both are zero as
  // long as every gate was finite.
  V from_positive, from_negative;

  TORCH_EXT_INLINE V past_infinite_gate(V h) const {
    const V result = select(h > 0.0, from_positive, select(h < 0.0, from_negative, h * kInfinity));
    return select(from_positive == 0.0, h, result);
  }

  TORCH_EXT_INLINE RealAffine followed_by(RealAffine then) const {
    const Finite both = Finite::followed_by(then);
    const auto finite = from_positive == 0.0;
    if (Lanes<V>::all(finite)) return {both, then.from_positive, then.from_negative};
    return {{select(finite, both.gate, this->gate), select(finite, both.term, this->term)},
            select(finite, then.from_positive, then.of_infinity(from_positive)),
            select(finite, then.from_negative, then.of_infinity(from_negative))};
  }

 private:
  TORCH_EXT_INLINE V of_infinity(V h) const {
    return past_infinite_gate(this->gate.mantissa * h + this->term.mantissa);
  }
};

// h -> a * h + b, from inputs (b, a, weight). If `weighted`, outputs are multiplied by the weight.
// A derivative then needs no second pass, and h cannot overflow before it is weighted.
template <typename Value>
struct Recurrence : ScanOperator<Value, 3> {
  using typename Recurrence::ScanOperator::Inputs;
  using typename Recurrence::ScanOperator::Position;
  using V = LaneOf<Value>;
  using Number = Unbounded<Value>;
  using State = std::conditional_t<kIsReal<Value>, RealAffine<V>, Affine<Number>>;
  static constexpr bool kTakesInitial = true;
  static constexpr bool kCastsInput = false;

  bool weighted;
  // h -> a * (h + b) instead, with h + b as the output of an exclusive scan. Run backwards, that
  // is the transpose of the ordinary form.
  bool transposed;

  void configure(const ScanFunction& function) {
    weighted = function.weighted;
    transposed = function.transposed;
  }

  static TORCH_EXT_INLINE State affine(Number gate, Number term) {
    State state{};
    state.gate = gate;
    state.term = term;
    return state;
  }
  static TORCH_EXT_INLINE State identity() {
    return affine(unscaled(constant<Value>(1)), unscaled(constant<Value>(0)));
  }
  static TORCH_EXT_INLINE State start(Value initial) {
    return affine(identity().gate, scaled(initial, kStateBound));
  }
  static TORCH_EXT_INLINE Value final_value(State state) { return rounded(result_of(state)); }

  // Sets the gate at a reset to one: an infinite or NaN gate would turn the zero state into NaN.
  template <typename Mask>
  TORCH_EXT_INLINE void on_reset(Inputs& in, Mask resets) const {
    if (!transposed) in[1] = select(resets, constant<Value>(1), in[1]);
  }

  TORCH_EXT_INLINE State lift(const Inputs& in, Position) const {
    const Number a = scaled(in[1], kFactorBound), b = scaled(in[0], kStateBound);
    State state = affine(a, transposed ? a * b : b);
    if constexpr (kIsReal<Value>) {
      const auto finite = magnitude(in[1]) != kInfinity;
      if (Lanes<V>::all(finite)) return state;
      const V zero = splat<V>(0), added = transposed ? zero : in[0];
      state = {{select(finite, a, identity().gate),
                select(finite, state.term, transposed ? b : unscaled(zero))},
               select(finite, zero, added + in[1]),
               select(finite, zero, added - in[1])};
    }
    return state;
  }
  static TORCH_EXT_INLINE State combine(State first, State then) { return first.followed_by(then); }
  static TORCH_EXT_INLINE State normalize(State state) {
    state.gate = rescaled(state.gate, kStateBound);
    state.term = rescaled(state.term, kStateBound);
    return state;
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs& in) const {
    Number h = result_of(state);
    // A shortcut for the usual case. It rounds exactly as the code after it does.
    const Value total = transposed ? mantissa_of(h) + in[0] : mantissa_of(h);
    if (Lanes<V>::all(is_unscaled(h) & weighs_plainly(total, in[2]))) {
      return weighted ? total * in[2] : total;
    }
    if (transposed) h = h + scaled(in[0], kStateBound);
    if (!weighted) return rounded(h);
    return rounded_product(rescaled(h, kStateBound), scaled(in[2], kStateBound));
  }

  // Whether total * weight in plain doubles is the correct output. Terms within a complex product
  // may cancel, so they must neither overflow nor underflow.
  TORCH_EXT_INLINE auto weighs_plainly(Value total, Value weight) const {
    if (kIsReal<Value> || !weighted) return is_moderate(constant<Value>(1), 1);  // True.
    return is_moderate(total, 0x1p400) & is_moderate(weight, 0x1p400);
  }

  // The value of h: the state's function applied to zero.
  static TORCH_EXT_INLINE Number result_of(State state) {
    if constexpr (kIsReal<Value>) {
      const auto finite = state.from_positive == 0.0;
      if (Lanes<V>::all(finite)) return state.term;
      return select(finite, state.term, unscaled(state.past_infinite_gate(state.term.mantissa)));
    } else {
      return state.term;
    }
  }
};

}  // namespace torch_ext
