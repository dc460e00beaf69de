// Each thread scans a run: consecutive positions of one line. A form is the number format in which
// it holds the operator's state meanwhile, with the arithmetic for that format. A form defines:
//
//   Inputs                          a FormInputs of the types that operands are read as
//   State, identity()
//   take(op, state, inputs, step)   the state after one more element
//   project(op, state, inputs)      the output
//   is_ordinary<kTotal>(state)      false if the last step left the form's range
//
// A thread walks its run twice. kTotal is true in the walk that totals the run, and false in the
// one that writes its outputs, which may ignore the fields that no output depends on. WideForm is
// below, and float32/forms.h has the other forms.
#pragma once

#include "cuda/vendor.h"
#include "math/scan/table.h"

namespace torch_ext::gpu {

struct Step {
  int64_t position;  // Along the scanned axis.
  bool resets;       // Whether the reset mask is true here. The state is then the identity already.
};

struct NoInput {};

template <typename First, typename Second = NoInput, typename Third = NoInput>
struct FormInputs {
  First first;
  Second second;
  Third third;
};

// The form that uses the operator's own state: doubles, complex doubles or 64-bit integers.
template <typename Op>
struct WideForm {
  using Value = typename Op::Value;
  using State = typename Op::State;
  using Inputs = FormInputs<Value, std::conditional_t<(Op::kInputs > 1), Value, NoInput>,
                            std::conditional_t<(Op::kInputs > 2), Value, NoInput>>;

  // Unrolling pays where a step costs little more than looking up its dtypes.
  static constexpr bool kIsUnrolled = Op::kIsInteger || std::is_same_v<Op, DoubleSum<double>>;

  static TORCH_EXT_DEVICE State identity() { return Op::identity(); }

  static TORCH_EXT_DEVICE State take(const Op& op, State state, const Inputs& in, Step step) {
    Array inputs(in);
    op.on_reset(inputs.values, step.resets);
    return Op::normalize(Op::combine(state, op.lift(inputs.values, step.position)));
  }

  static TORCH_EXT_DEVICE Value project(const Op& op, State state, const Inputs& in) {
    return op.project(state, Array(in).values);
  }

  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State) {
    return true;
  }

 private:
  struct Array {
    typename Op::Inputs values;

    TORCH_EXT_DEVICE explicit Array(const Inputs& in) {
      values[0] = in.first;
      if constexpr (Op::kInputs > 1) values[1] = in.second;
      if constexpr (Op::kInputs > 2) values[2] = in.third;
    }
  };
};

}  // namespace torch_ext::gpu
