// The float32 form of each real operator, for results of 32 bits or fewer. Besides what form.h
// lists, each converts its state from and to the operator's, which happens about once in a run:
//
//   narrow(wide)           to float32; the result is ordinary if the loop can start from it
//   widen<kTotal>(state)   back to the operator's own state
//
// An operator that has no form here is walked in float64.
#pragma once

#include "cuda/scan/float32/exponentials.h"
#include "cuda/scan/form.h"

namespace torch_ext::gpu {

constexpr float kFloatInfinity = __builtin_inff();

struct Float32Sum {
  using Op = Sum<double>;
  using Inputs = FormInputs<float>;
  struct State {
    SplitSum total;
  };
  struct Term {
    float total;
  };

  static TORCH_EXT_DEVICE State identity() { return {{0, 0}}; }
  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step) {
    return Op::combine(state, Term{in.first});
  }
  static TORCH_EXT_DEVICE float project(const Op&, State state, const Inputs&) {
    return state.total.prefix + state.total.terms;
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return state.total.is_ordinary();
  }
  // A prefix beyond the range of floats leaves terms that are not finite.
  static TORCH_EXT_DEVICE State narrow(Op::State wide) { return {SplitSum::of(wide.total)}; }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    return {kTotal ? state.total.terms : double{state.total.prefix} + state.total.terms};
  }
};

struct Float32Product {
  using Op = Product<double>;
  using Inputs = FormInputs<float>;
  using State = ScaledFloat;

  static TORCH_EXT_DEVICE State identity() { return {1}; }
  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step) {
    return Op::combine(state, in.first);
  }
  static TORCH_EXT_DEVICE ScaledFloat project(const Op&, State state, const Inputs&) {
    return state;
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return state.is_ordinary;
  }
  static TORCH_EXT_DEVICE State narrow(Op::State wide) { return ScaledFloat::of(wide); }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    return state.widened<kTotal>();
  }
};

// An index, which is always int64.
struct Index {
  int64_t value;
};

struct Float32Extremum {
  using Op = Extremum<double>;
  using Inputs = FormInputs<float>;
  struct State {
    float best;
    int64_t position;
  };

  static TORCH_EXT_DEVICE State identity() { return {-kFloatInfinity, 0}; }
  static TORCH_EXT_DEVICE State take(const Op& op, State state, const Inputs& in, Step step) {
    return Op::combine(state, State{inverted(op, in.first), step.position});
  }
  static TORCH_EXT_DEVICE float project(const Op& op, State state, const Inputs&) {
    return inverted(op, state.best);
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State) {
    return true;
  }
  static TORCH_EXT_DEVICE State narrow(Op::State wide) { return {float(wide.best), wide.position}; }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    return {state.best, state.position};
  }

 private:
  static TORCH_EXT_DEVICE float inverted(const Op& op, float x) {
    return bit_cast<float>(bit_cast<uint32_t>(x) ^ uint32_t(op.inverted >> 32));
  }
};

struct Float32RecordSum {
  using Op = RecordSum<double>;
  using Inputs = FormInputs<float, Index>;
  struct State {
    float sum;
    int64_t index, position;
  };

  static TORCH_EXT_DEVICE State identity() { return {0, -1, 0}; }
  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step step) {
    return Op::combine(state, State{in.first, in.second.value, step.position});
  }
  static TORCH_EXT_DEVICE float project(const Op&, State state, const Inputs&) {
    return Op::project(state, {});
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return ::fabsf(state.sum) <= kMostOrdinary;
  }
  static TORCH_EXT_DEVICE State narrow(Op::State wide) {
    return {float(wide.sum), int64_t(wide.index), int64_t(wide.position)};
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    return {state.sum, double(state.index), double(state.position)};
  }
};

struct Float32LogSum {
  using Op = LogSum<double>;
  using Inputs = FormInputs<float>;
  using State = FloatLogSum;

  static TORCH_EXT_DEVICE State identity() { return {-kFloatInfinity}; }
  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step) {
    return state + in.first;
  }
  static TORCH_EXT_DEVICE float project(const Op&, State state, const Inputs&) {
    return state.top + log_of_one_plus(state.rest);
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return state.is_ordinary;
  }
  // All that went before counts as one term.
  static TORCH_EXT_DEVICE State narrow(Op::State wide) {
    const auto top = float(Op::final_value(wide));
    return {top, 0, top == top};
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    return Op::start(double{state.top} + log_of_one_plus(state.rest));
  }
};

// What the derivatives of LogSum share.
struct Float32ExponentialSum {
  using Inputs = FormInputs<float, float, float>;
  using State = FloatExponentials;

  static TORCH_EXT_DEVICE State identity() { return {0, -kFloatInfinity}; }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return state.is_ordinary;
  }
  static TORCH_EXT_DEVICE State narrow(Exponentials<double> wide) { return State::of(wide); }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Exponentials<double> widen(State state) {
    return state.widened();
  }
};

struct Float32SoftmaxSum : Float32ExponentialSum {
  using Op = SoftmaxSum<double>;

  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step) {
    const bool is_absent = ::fabsf(in.second) == kFloatInfinity;
    return Op::combine(state, is_absent ? identity() : State{in.first, -in.second});
  }
  static TORCH_EXT_DEVICE CheckedFloat project(const Op&, State state, const Inputs& in) {
    const float power = state.level + in.third;
    return {state.sum * exp_or_zero(power), bool(!(power > kMostPower) & (in.third == in.third))};
  }
};

struct Float32SoftmaxCorrection : Float32ExponentialSum {
  using Op = SoftmaxCorrection<double>;

  static TORCH_EXT_DEVICE State take(const Op&, State state, const Inputs& in, Step) {
    return Op::combine(state, State{1, in.third});
  }
  static TORCH_EXT_DEVICE CheckedFloat project(const Op&, State state, const Inputs& in) {
    const float size = ::fabsf(in.second), power = in.second - state.level;
    const bool is_kept = (size < float(kCorrectedFrom)) | (size == kFloatInfinity);
    const float factor = exp_or_zero(power) * fast_reciprocal(state.sum);
    return {is_kept ? in.first : in.first * factor, bool(is_kept | (::fabsf(power) <= kMostPower))};
  }
};

// Each use has its own kernel, so a recurrence pays nothing for the options that it does not use.
// kAny is for a weighted one that is also transposed, or whose weights are float64.
enum class RecurrenceUse { kPlain, kTransposed, kWeighted, kAny };

template <RecurrenceUse kUse>
struct Float32Recurrence {
  using Op = Recurrence<double>;
  using Weight =
      std::conditional_t<kUse == RecurrenceUse::kAny, ScaledFloat,
                         std::conditional_t<kUse == RecurrenceUse::kWeighted, float, NoInput>>;
  using Inputs = FormInputs<float, Gate, Weight>;
  using State = Affine<ScaledFloat, CheckedFloat>;

  static TORCH_EXT_DEVICE State identity() { return {{1}, {0}}; }
  static TORCH_EXT_DEVICE State take(const Op& op, State state, const Inputs& in, Step step) {
    const CheckedFloat b{in.first};
    const Gate a = step.resets && !is_transposed(op) ? Gate::of(1.f) : in.second;
    state.term.is_ordinary = true;
    return state.followed_by(Affine<Gate, CheckedFloat>{a, is_transposed(op) ? a * b : b});
  }
  static TORCH_EXT_DEVICE CheckedFloat project(const Op& op, State state, const Inputs& in) {
    const float h = is_transposed(op) ? state.term.value + in.first : state.term.value;
    if constexpr (kUse == RecurrenceUse::kAny) {
      const ScaledFloat weight = in.third;
      return {ScaledFloat{h * weight.mantissa, 0, weight.exponent}.to_float(),
              bool(weight.is_ordinary & is_ordinary_size(h))};
    } else if constexpr (kUse == RecurrenceUse::kWeighted) {
      return {h * in.third};
    } else {
      return {h};
    }
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE bool is_ordinary(State state) {
    return state.term.is_ordinary & (!kTotal | state.gate.is_ordinary);
  }
  static TORCH_EXT_DEVICE State narrow(Op::State wide) {
    const ScaledFloat h = ScaledFloat::of(Op::result_of(wide));
    const bool fits = h.mantissa == 0 || (h.exponent >= -63 && h.exponent < 49);
    return {{1}, {h.to_float(), h.is_ordinary && fits}};
  }
  template <bool kTotal>
  static TORCH_EXT_DEVICE Op::State widen(State state) {
    Op::State wide = Op::start(state.term.value);
    if (kTotal) wide.gate = state.gate.template widened<true>();
    return wide;
  }

 private:
  static TORCH_EXT_DEVICE bool is_transposed(const Op& op) {
    return kUse == RecurrenceUse::kAny ? op.transposed : kUse == RecurrenceUse::kTransposed;
  }
};

// Whether a form's fastest loop is the one for exclusive scans. Derivatives of inclusive scans are
// exclusive.
template <typename Form>
constexpr bool kIsUsuallyExclusive = false;
template <RecurrenceUse kUse>
constexpr bool kIsUsuallyExclusive<Float32Recurrence<kUse>> = kUse != RecurrenceUse::kPlain;

// Calls visit(Tag<Form>{}) with the operator's float32 form, or its wide one if it has none.
template <typename Op, typename Visit>
void with_form(const Op& op, [[maybe_unused]] DType weight, Visit&& visit) {
  if constexpr (std::is_same_v<Op, Sum<double>>) {
    visit(Tag<Float32Sum>{});
  } else if constexpr (std::is_same_v<Op, Product<double>>) {
    visit(Tag<Float32Product>{});
  } else if constexpr (std::is_same_v<Op, Extremum<double>>) {
    visit(Tag<Float32Extremum>{});
  } else if constexpr (std::is_same_v<Op, RecordSum<double>>) {
    visit(Tag<Float32RecordSum>{});
  } else if constexpr (std::is_same_v<Op, LogSum<double>>) {
    visit(Tag<Float32LogSum>{});
  } else if constexpr (std::is_same_v<Op, SoftmaxSum<double>>) {
    visit(Tag<Float32SoftmaxSum>{});
  } else if constexpr (std::is_same_v<Op, SoftmaxCorrection<double>>) {
    visit(Tag<Float32SoftmaxCorrection>{});
  } else if constexpr (std::is_same_v<Op, Recurrence<double>>) {
    if (op.weighted && (op.transposed || weight == DType::Float64)) {
      return visit(Tag<Float32Recurrence<RecurrenceUse::kAny>>{});
    }
    if (op.weighted) return visit(Tag<Float32Recurrence<RecurrenceUse::kWeighted>>{});
    if (op.transposed) return visit(Tag<Float32Recurrence<RecurrenceUse::kTransposed>>{});
    visit(Tag<Float32Recurrence<RecurrenceUse::kPlain>>{});
  } else {
    visit(Tag<WideForm<Op>>{});
  }
}

}  // namespace torch_ext::gpu
