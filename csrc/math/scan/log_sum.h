#pragma once

#include "math/exponential.h"
#include "math/scan/operator.h"

namespace torch_ext {

// The number sum * e^level, where `level` is a multiple of 256. Each term then costs one exp, and
// adding two such numbers costs none: the one with the lower level is multiplied by 1, by the
// constant e^-256, or by 0.
template <typename Value>
struct Exponentials {
  using V = LaneOf<Value>;
  static constexpr double kStep = 256;
  static constexpr double kOneStepDown = 6.616261056709485e-112;  // e^-kStep

  Value sum;
  V level;

  static TORCH_EXT_INLINE Exponentials none() { return {constant<Value>(0), splat<V>(-kInfinity)}; }

  // e^x, for a real part between -kStep and kStep.
  static TORCH_EXT_INLINE Value exp(Value x, V real) {
    const Scaled<V> term = scaled_exp(real);
    return with_phase_of(x, term.mantissa * power_of_two(term.exponent));
  }

  // e^x.
  static TORCH_EXT_INLINE Exponentials of(Value x) {
    const V real = real_part(x);
    // From 2^59 on, infinities included, the logarithm of a sum is lost in rounding.
    const auto huge = magnitude(real) >= 0x1p59;
    const V level = select(huge, real, (real + 0x1.8p52 * kStep) - 0x1.8p52 * kStep);
    return {exp(x, select(huge, splat<V>(0), real - level)), level};
  }

  friend TORCH_EXT_INLINE Exponentials operator+(Exponentials a, Exponentials b) {
    if (Lanes<V>::all(a.level == b.level)) return {a.sum + b.sum, b.level};
    const V top = larger(a.level, b.level);
    return {a.sum_on(top) + b.sum_on(top), top};
  }

 private:
  TORCH_EXT_INLINE Value sum_on(V top) const {
    const V lower = select(top - level == kStep, splat<V>(kOneStepDown), splat<V>(0));
    return times_real(sum, select(top == level, splat<V>(1), lower));
  }
};

// The logarithm of a sum of exponentials. The largest element is kept apart, and the output is
// that element plus log1p(the other terms / its term), which stays precise near zero.
template <typename Value>
struct LogSum : ScanOperator<Value> {
  using typename LogSum::ScanOperator::Inputs;
  using typename LogSum::ScanOperator::Position;
  using V = LaneOf<Value>;
  using Term = Exponentials<Value>;
  static constexpr bool kTakesInitial = true;

  // The terms of a sum, each divided by e^level as in Exponentials.
  struct Terms {
    Value largest;      // The element with the largest real part.
    Value top, others;  // Its exponential, and the sum of all the others'.

    // The compiler may drop x + -0, but not x + 0.
    static TORCH_EXT_INLINE Terms of(Value x, Value exp) { return {x, exp, -constant<Value>(0)}; }

    // Real or complex, a NaN ends up in `top` or `others`.
    friend TORCH_EXT_INLINE Terms operator+(Terms a, Terms b) {
      const Value others = a.others + b.others;
      if constexpr (kIsReal<Value>) {
        return {larger(b.largest, a.largest), larger(b.top, a.top), others + smaller(a.top, b.top)};
      } else {
        const auto later = b.largest.re >= a.largest.re;
        return {select(later, b.largest, a.largest), select(later, b.top, a.top),
                others + select(later, a.top, b.top)};
      }
    }
    TORCH_EXT_INLINE Value log() const { return log1p_of_ratio(others, top, largest); }
  };

  struct State {
    Terms terms;
    V level;
  };

  static TORCH_EXT_INLINE State identity() {
    return {Terms::of(constant<Value>(-kInfinity), constant<Value>(0)), splat<V>(-kInfinity)};
  }
  static TORCH_EXT_INLINE State start(Value x) {
    const Term term = Term::of(x);
    return {Terms::of(x, term.sum), term.level};
  }
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) { return start(x[0]); }
  static TORCH_EXT_INLINE State combine(State first, State then) {
    if (Lanes<V>::all(first.level == then.level)) return {first.terms + then.terms, then.level};
    const V level = larger(first.level, then.level);
    return {terms_on(level, first) + terms_on(level, then), level};
  }
  static TORCH_EXT_INLINE Value final_value(State state) { return state.terms.log(); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) { return state.terms.log(); }

 private:
  // The state's terms, rescaled to `level`. Terms two or more levels lower are dropped, since they
  // would only make slow subnormals. On level zero the output may be tiny, so there they are kept
  // for three levels, which reaches the smallest double.
  static TORCH_EXT_INLINE Terms terms_on(V level, State state) {
    const V gap = select(level == state.level, splat<V>(0), level - state.level);
    const V one = splat<V>(1), one_step = splat<V>(Term::kOneStepDown);
    const V two_steps = select((gap <= 3 * Term::kStep) & (level == 0.0),
                               splat<V>(4.377491037053051e-223), splat<V>(0));
    const V first = select(gap < 2 * Term::kStep, one, two_steps);
    const V second = select((gap == 0.0) | (gap == 2 * Term::kStep), one, one_step);
    const Terms& terms = state.terms;
    return {terms.largest, times_real(times_real(terms.top, first), second),
            times_real(times_real(terms.others, first), second)};
  }
};

// The base of SoftmaxSum and SoftmaxCorrection, which make up the derivatives of LogSum.
template <typename Value, int kInputs>
struct ExponentialSum : ScanOperator<Value, kInputs> {
  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE State identity() { return State::none(); }
  template <typename First = State, typename Then = State>
  static TORCH_EXT_INLINE First combine(First first, Then then) {
    return first + then;
  }
};

// From inputs (g, y, x), the sum over s up to t of g[s] * e^(x[t] - y[s]): the derivative of
// LogSum, in forward or reverse mode. A term with an infinite y counts as zero.
template <typename Value>
struct SoftmaxSum : ExponentialSum<Value, 3> {
  using typename SoftmaxSum::ScanOperator::Inputs;
  using typename SoftmaxSum::ScanOperator::Position;
  using V = LaneOf<Value>;
  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE State lift(const Inputs& in, Position) {
    const State weight = State::of(-in[1]);
    const auto absent = magnitude(weight.level) == kInfinity;
    return {select(absent, State::none().sum, weight.sum * in[0]),
            select(absent, State::none().level, weight.level)};
  }
  static TORCH_EXT_INLINE Value project(State state, const Inputs& in) {
    const V power = select(state.level == -kInfinity, splat<V>(0), state.level + real_part(in[2]));
    const Scaled<V> factor = scaled_exp(clamp(power, -1400, 1400));
    return times_power_of_two(state.sum * with_phase_of(in[2], factor.mantissa), factor.exponent);
  }
};

}  // namespace torch_ext
