#pragma once

#include "math/scan/product.h"

namespace torch_ext {

// h -> a * h + b, from inputs (b, a, weight). Outputs are multiplied by the weight, which lets a
// derivative finish in the same pass and the same range.
template <typename Value>
struct Recurrence : ScanOperator<Value, 3> {
  using typename Recurrence::ScanOperator::Inputs;
  using typename Recurrence::ScanOperator::Position;
  using Number = Scaled<Value>;
  static constexpr bool kTakesInitial = true;

  bool weighted;
  // h -> a * (h + b) instead, with h + b as the output of an exclusive scan. Run backwards, that
  // is the transpose of the ordinary form.
  bool transposed;

  void configure(const ScanFunction& function) {
    weighted = function.weighted;
    transposed = function.transposed;
  }

  struct State {
    Number gate, h;
  };

  static TORCH_EXT_INLINE State identity() {
    return {Number::plain(constant<Value>(1)), Number::plain(constant<Value>(0))};
  }
  static TORCH_EXT_INLINE State start(Value initial) {
    return {identity().gate, Number::plain(initial).rescaled(kStateBound)};
  }
  TORCH_EXT_INLINE State lift(const Inputs& in, Position) const {
    const Number a = Number::plain(in[1]).rescaled(kFactorBound);
    const Number b = Number::plain(in[0]).rescaled(kStateBound);
    return {a, transposed ? a * b : b};
  }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.gate * then.gate, then.gate * first.h + then.h};
  }
  static TORCH_EXT_INLINE State normalize(State state) {
    return {state.gate.rescaled(kStateBound), state.h.rescaled(kStateBound)};
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs& in) const {
    Number h = state.h;
    // The usual case rounds as the general one does. Within a complex product, terms that would
    // cancel must not overflow.
    auto is_usual = h.exponent == 0.0;
    if (!kIsReal<Value> && weighted) is_usual &= is_moderate(in[2], kStateBound);
    if (Lanes<LaneOf<Value>>::all(is_usual)) {
      const Value total = transposed ? h.mantissa + in[0] : h.mantissa;
      return weighted ? total * in[2] : total;
    }
    if (transposed) h = h + Number::plain(in[0]).rescaled(kStateBound);
    if (!weighted) return h.value();
    return product_value(h.rescaled(kStateBound), Number::plain(in[2]).rescaled(kStateBound));
  }
};

}  // namespace torch_ext
