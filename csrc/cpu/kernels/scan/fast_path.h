// Shortcuts for ordinary values. An operator that has none here still works.
//
// A state is plain if some of its fields are known constants: compress leaves those out and expand
// puts them back, so that the compiler drops their arithmetic. Folding the shortcut's lift without
// normalizing gives the same numbers as the operator does, provided that is_plain holds for all
// inputs, and stays_plain for every fourth state.
#pragma once

#include "cpu/kernels/scan/tuning.h"
#include "math/scaled.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename Op>
struct NoFastPath {
  using State = typename Op::State;
  using Inputs = typename Op::Inputs;
  using V = typename Op::V;

  static constexpr bool kHasPlainCase = false;
  // Whether is_plain may be assumed of inputs that were floats.
  static constexpr bool kFloatsArePlain = false;
  // Whether the identity survives compress and expand as a later operand of combine.
  static constexpr bool kIdentityIsPlain = true;
  // Whether is_plain_prefix(state) exists, to say that outputs are the same if this earlier operand
  // of combine is compressed and expanded. After any other prefix, a state must be normalized.
  static constexpr bool kHasPlainPrefix = false;

  static TORCH_EXT_INLINE State lift(const Op& op, const Inputs& in, typename Op::Position t) {
    return op.lift(in, t);
  }
  static TORCH_EXT_INLINE auto stays_plain(State) { return V{} == V{}; }
  static TORCH_EXT_INLINE State compress(State state) { return state; }
  static TORCH_EXT_INLINE State expand(State state) { return state; }
};

template <typename Op>
struct FastPath : NoFastPath<Op> {};

template <typename Value>
struct FastPath<DoubleSum<Value>> : NoFastPath<DoubleSum<Value>> {
  using Op = DoubleSum<Value>;
  using State = typename Op::State;
  static constexpr bool kHasPlainCase = true, kHasPlainPrefix = true;

  static TORCH_EXT_INLINE State lift(const Op&, const Value* x, typename Op::Position) {
    return expand(x[0]);
  }
  static TORCH_EXT_INLINE auto is_plain(const Value* x) { return magnitude(x[0]) < Op::kHuge; }
  static TORCH_EXT_INLINE auto is_plain_prefix(State state) { return magnitude(state.huge) == 0.0; }
  static TORCH_EXT_INLINE Value compress(State state) { return state.ordinary; }
  // The compiler may drop x + -0, but not x + 0.
  static TORCH_EXT_INLINE State expand(Value total) { return {total, -constant<Value>(0)}; }
};

// With four more factors, even floats, and a normalized prefix, such a product is still a normal
// double. The range reaches further down for the sake of small probabilities.
template <typename Value>
TORCH_EXT_INLINE auto is_plain_product(Value x) {
  return is_zero_or_within(x, kIsReal<Value> ? 0x1p-320 : 0x1p-128, 0x1p128);
}

template <typename Value>
struct FastPath<Product<Value>> : NoFastPath<Product<Value>> {
  using Op = Product<Value>;
  using State = typename Op::State;
  static constexpr bool kHasPlainCase = true, kFloatsArePlain = true;

  static TORCH_EXT_INLINE State lift(const Op&, const Value* x, typename Op::Position) {
    return expand(x[0]);
  }
  static TORCH_EXT_INLINE auto is_plain(const Value* x) { return is_moderate(x[0], 0x1p48); }
  static TORCH_EXT_INLINE auto stays_plain(State state) {
    return is_plain_product(compress(state));
  }
  static TORCH_EXT_INLINE Value compress(State state) { return mantissa_of(state); }
  static TORCH_EXT_INLINE State expand(Value mantissa) { return unscaled(mantissa); }
};

template <typename Value>
struct FastPath<Recurrence<Value>> : NoFastPath<Recurrence<Value>> {
  using Op = Recurrence<Value>;
  using State = typename Op::State;
  static constexpr bool kHasPlainCase = true, kFloatsArePlain = true, kHasPlainPrefix = true;

  struct Plain {
    Value gate, h;
  };

  static TORCH_EXT_INLINE State lift(const Op& op, const Value* in, typename Op::Position) {
    return expand({in[1], op.transposed ? in[1] * in[0] : in[0]});
  }
  static TORCH_EXT_INLINE auto is_plain(const Value* in) {
    return is_moderate(in[0], 0x1p128) & is_moderate(in[1], 0x1p48);
  }
  static TORCH_EXT_INLINE auto stays_plain(State state) {
    return is_plain_product(compress(state).gate) & is_moderate(compress(state).h, 0x1p128);
  }
  static TORCH_EXT_INLINE auto is_plain_prefix(State state) {
    if constexpr (kIsReal<Value>) {
      return is_unscaled(state.term) & (state.from_positive == 0.0);
    } else {
      return is_unscaled(state.term);
    }
  }
  static TORCH_EXT_INLINE Plain compress(State state) {
    return {mantissa_of(state.gate), mantissa_of(state.term)};
  }
  static TORCH_EXT_INLINE State expand(Plain plain) {
    return Op::affine(unscaled(plain.gate), unscaled(plain.h));
  }
};

template <typename Value>
struct FastPath<SoftmaxSum<Value>> : NoFastPath<SoftmaxSum<Value>> {
  using Op = SoftmaxSum<Value>;
  using State = typename Op::State;
  static constexpr bool kHasPlainCase = true, kIdentityIsPlain = false;

  static TORCH_EXT_INLINE State lift(const Op&, const Value* in, typename Op::Position) {
    return expand(State::exp(-in[1], -real_part(in[1])) * in[0]);
  }
  static TORCH_EXT_INLINE auto is_plain(const Value* in) {
    return magnitude(real_part(in[1])) < State::kStep / 2;
  }
  static TORCH_EXT_INLINE Value compress(State state) { return state.sum; }
  static TORCH_EXT_INLINE State expand(Value sum) { return {sum, splat<LaneOf<Value>>(0)}; }
};

template <typename Value>
struct FastPath<LogSum<Value>> : NoFastPath<LogSum<Value>> {
  using Op = LogSum<Value>;
  using State = typename Op::State;
  static constexpr bool kHasPlainCase = true, kIdentityIsPlain = false;

  static TORCH_EXT_INLINE State lift(const Op&, const Value* x, typename Op::Position) {
    return expand(Op::Terms::of(x[0], Op::Term::exp(x[0], real_part(x[0]))));
  }
  static TORCH_EXT_INLINE auto is_plain(const Value* x) {
    return magnitude(real_part(x[0])) < Op::Term::kStep / 2;
  }
  static TORCH_EXT_INLINE auto compress(State state) { return state.terms; }
  static TORCH_EXT_INLINE State expand(typename Op::Terms sum) {
    return {sum, splat<LaneOf<Value>>(0)};
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
