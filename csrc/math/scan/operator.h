// What the CPU and GPU scan engines need from a scan operator. A line is the elements along the
// scanned axis that share all their other indices. Output t of a line is
//
//   project(start ∘ lift(inputs[0]) ∘ ... ∘ lift(inputs[t]), inputs[t])
//
// where ∘ is combine, and `start` is the identity or the initial state. An exclusive scan leaves
// out the last lift. An operator defines:
//
//   State                   a struct of lane types (see lanes.h), which engines treat as opaque
//   identity()              the state of no elements
//   lift(inputs, t)         the state of one element, which lies at position t of the scanned axis
//   combine(first, then)    associative; need not commute
//   project(state, inputs)  the output
//
// and overrides whichever of the defaults below it needs to. It is then listed in kind.h. Where
// combine is a template, a GPU also calls it on float32 numbers (cuda/scan/float32/forms.h).
#pragma once

#include <type_traits>

#include "math/complex.h"
#include "math/scan/kind.h"

namespace torch_ext {

template <typename ValueType, int kInputCount = 1>
struct ScanOperator {
  using Value = ValueType;
  using V = LaneOf<Value>;
  using Position = SignedLanes<V>;

  static constexpr int kInputs = kInputCount;
  using Inputs = Value[kInputs];

  static constexpr bool kIsInteger = std::is_integral_v<typename Lanes<V>::Scalar>;
  // Whether every grouping gives the same bits.
  static constexpr bool kIsExact = kIsInteger;
  // Whether state.position is a second output. Such a scan is never exclusive.
  static constexpr bool kWritesPositions = false;
  // Whether a scan can be stopped and resumed. The operator then defines final_value(state), and
  // start(value), which turns such a value back into a state.
  static constexpr bool kTakesInitial = false;
  // Whether input 0 is first cast to the result's dtype, as by torch's `dtype=`.
  static constexpr bool kCastsInput = true;

  // Whether this operator computes results of that dtype.
  static constexpr bool accepts(DType result) {
    return is_integer(result) == kIsInteger && is_complex(result) != kIsReal<Value>;
  }

  // Sets the operator's own members, if it has any.
  void configure(const ScanFunction&) {}

  // Where a reset mask is true, engines replace the state by the identity. They call this hook
  // before they lift that position's inputs, and it may change those.
  template <typename Mask>
  static TORCH_EXT_INLINE void on_reset(Inputs&, Mask /*resets*/) {}

  // The same state with its fields back in range. Engines call it on each result of combine that
  // they go on to combine again.
  template <typename State>
  static TORCH_EXT_INLINE State normalize(State state) {
    return state;
  }
};

}  // namespace torch_ext
