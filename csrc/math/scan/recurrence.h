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
  static constexpr int kCost = 4;
  static constexpr bool kTakesInitial = true;
  static constexpr bool kHasPlainCase = true;
  static constexpr bool kFloatsArePlain = true;
  static constexpr bool kHasPlainPrefix = true;

  bool weighted;
  // h -> a * (h + b) instead, with h + b as the output of an exclusive scan. Run backwards, that
  // is the transpose of the ordinary form.
  bool transposed;

  static constexpr int kVariants = 4;
  TORCH_EXT_INLINE int variant() const { return weighted + 2 * transposed; }
  TORCH_EXT_INLINE void become(int variant) {
    weighted = variant % 2;
    transposed = variant / 2;
  }
  TORCH_EXT_INLINE bool reads(int input) const { return input < 2 || weighted; }

  struct State {
    Number gate, h;
  };

  static TORCH_EXT_INLINE State identity() {
    return {Number::plain(constant<Value>(1)), Number::plain(constant<Value>(0))};
  }
  static TORCH_EXT_INLINE State start(Value initial) {
    return {identity().gate, Number::plain(initial).rescaled(kSettledBound)};
  }
  template <bool kPlain>
  TORCH_EXT_INLINE State lift(const Inputs& in, Position) const {
    Number b = Number::plain(in[0]), a = Number::plain(in[1]);
    if constexpr (kPlain) return {a, Number::plain(transposed ? in[1] * in[0] : in[0])};
    a = a.rescaled(kFactorBound);
    b = b.rescaled(kSettledBound);
    return {a, transposed ? a * b : b};
  }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    return {first.gate * then.gate, then.gate * first.h + then.h};
  }
  static TORCH_EXT_INLINE State settle(State state) {
    return {state.gate.rescaled(kSettledBound), state.h.rescaled(kSettledBound)};
  }
  TORCH_EXT_INLINE Value project(State state, const Inputs& in) const {
    Number h = state.h;
    // The usual case rounds as the general one does. Within a complex product, terms that would
    // cancel must not overflow.
    auto is_usual = h.exponent == 0.0;
    if (!kIsReal<Value> && weighted) is_usual &= is_moderate(in[2], kSettledBound);
    if (Lanes<LaneOf<Value>>::all(is_usual)) {
      const Value total = transposed ? h.mantissa + in[0] : h.mantissa;
      return weighted ? total * in[2] : total;
    }
    if (transposed) h = h + Number::plain(in[0]).rescaled(kSettledBound);
    if (!weighted) return h.value();
    return product_value(h.rescaled(kSettledBound), Number::plain(in[2]).rescaled(kSettledBound));
  }

  static TORCH_EXT_INLINE auto is_plain(const Inputs& in) {
    return is_moderate(in[0], kSettledBound) & is_moderate(in[1], kFactorBound);
  }
  static TORCH_EXT_INLINE auto stays_plain(State state) {
    return is_plain_product(state.gate.mantissa) & is_moderate(state.h.mantissa, kSettledBound);
  }
  static TORCH_EXT_INLINE auto is_plain_prefix(State state) { return state.h.exponent == 0.0; }
  struct Plain {
    Value gate, h;
  };
  static TORCH_EXT_INLINE Plain compress(State state) {
    return {state.gate.mantissa, state.h.mantissa};
  }
  static TORCH_EXT_INLINE State expand(Plain plain) {
    return {Number::plain(plain.gate), Number::plain(plain.h)};
  }
};

}  // namespace torch_ext
