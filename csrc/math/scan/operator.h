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

#include "math/complex.h"

namespace torch_ext {

template <typename ValueType, int kInputCount = 1>
struct ScanOperator {
  using Value = ValueType;
  using V = LaneOf<Value>;
  using Position = SignedLanes<V>;

  static constexpr int kInputs = kInputCount;
  using Inputs = Value[kInputs];

  // Whether every grouping gives the same bits, which leaves an engine free to choose.
  static constexpr bool kExact = false;
  // Whether state.position is a second output.
  static constexpr bool kWritesPositions = false;
  // Whether start(initial) exists, to stand for the identity where the caller gives a value.
  static constexpr bool kTakesInitial = false;
  // Whether is_plain(inputs) exists. Where that mask holds, lift<true> returns what lift<false>
  // would, but with constant fields, so that the compiler drops their share of combine.
  static constexpr bool kHasPlainCase = false;

  // The same state with its fields back in range. Between two calls an engine may combine up to
  // eight lifted states and two settled ones.
  template <typename State>
  static TORCH_EXT_INLINE State settle(State state) {
    return state;
  }
};

}  // namespace torch_ext
