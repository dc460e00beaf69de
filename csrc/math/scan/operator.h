// What a scan engine needs from an operator. Output t of a line is
//
//   project(start ∘ lift(inputs[0]) ∘ ... ∘ lift(inputs[t]), inputs[t])
//
// where ∘ is combine, and an exclusive scan leaves out the last lift. An operator defines:
//
//   State                     a struct of lane types, which engines move without looking inside
//   identity()
//   lift<kPlain>(inputs, t)   t is the position along the axis
//   combine(first, then)      associative; need not commute
//   project(state, inputs)
//
// and replaces whichever of the defaults below it needs to.
#pragma once

#include <type_traits>

#include "math/complex.h"

namespace torch_ext {

template <typename ValueType, int kInputCount = 1>
struct ScanOperator {
  using Value = ValueType;
  using V = LaneOf<Value>;
  using Position = SignedLanes<V>;

  static constexpr int kInputs = kInputCount;
  using Inputs = Value[kInputs];

  // The time that a real element takes, roughly, where that of a sum is one.
  static constexpr int kCost = 1;
  // Whether every grouping gives the same bits.
  static constexpr bool kIsExact = std::is_integral_v<typename Lanes<V>::Scalar>;
  // Whether every order does too.
  static constexpr bool kCommutes = kIsExact;
  // Whether state.position is a second output. Such a scan is never exclusive.
  static constexpr bool kWritesPositions = false;
  // Whether start(initial) exists, to stand for the identity where the caller gives a value.
  static constexpr bool kTakesInitial = false;

  // Optionally, the few values that the operator's own members take, numbered from zero. An engine
  // may then compile a loop for each, with them as constants.
  static constexpr int kVariants = 1;
  static TORCH_EXT_INLINE int variant() { return 0; }
  static TORCH_EXT_INLINE void become(int /*variant*/) {}

  static TORCH_EXT_INLINE bool reads(int /*input*/) { return true; }

  // The same state with its fields back in range. Engines call it on each state that they go on
  // to combine again.
  template <typename State>
  static TORCH_EXT_INLINE State settle(State state) {
    return state;
  }

  // Optionally, whether combine(first, then) is `first`, where that is usual and quick to tell.
  template <typename State>
  static TORCH_EXT_INLINE auto absorbs(State, State) {
    return V{} != V{};
  }

  // Optionally, a shortcut for ordinary values. A state is plain if some of its fields are known
  // constants: compress leaves those out and expand puts them back, so that the compiler drops
  // their arithmetic. Folding lift<true> without settling gives the same numbers as the general
  // way, provided that is_plain holds for all inputs, and stays_plain for every fourth state.
  static constexpr bool kHasPlainCase = false;
  // Whether is_plain may be assumed of inputs that were floats.
  static constexpr bool kFloatsArePlain = false;
  // Whether the identity survives compress and expand as a later operand of combine.
  static constexpr bool kIdentityIsPlain = true;
  // Whether is_plain_prefix(state) exists, to say that outputs are the same if this earlier operand
  // of combine is compressed and expanded. After any other prefix, a state must be settled.
  static constexpr bool kHasPlainPrefix = false;
  template <typename State>
  static TORCH_EXT_INLINE auto stays_plain(State) {
    return V{} == V{};
  }
  template <typename State>
  static TORCH_EXT_INLINE State compress(State state) {
    return state;
  }
  template <typename State>
  static TORCH_EXT_INLINE State expand(State state) {
    return state;
  }
};

}  // namespace torch_ext
