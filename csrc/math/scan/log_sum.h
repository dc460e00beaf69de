#pragma once

#include "math/exponential.h"
#include "math/scan/operator.h"

namespace torch_ext {

// sum * e^level, where the level is a multiple of 256. Each term then costs one exp, and adding
// two such numbers costs none: the lower one counts in full, by the constant e^-256, or not at all.
template <typename Value>
struct Exponentials {
  using V = LaneOf<Value>;
  static constexpr double kStep = 256;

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
    const V lower = select(top - level == kStep, splat<V>(6.616261056709485e-112), splat<V>(0));
    return times_real(sum, select(top == level, splat<V>(1), lower));
  }
};

// The part that the two operators below share.
template <typename Value, int kInputs>
struct ExponentialSum : ScanOperator<Value, kInputs> {
  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE State identity() { return State::none(); }
  static TORCH_EXT_INLINE State combine(State first, State then) { return first + then; }
};

template <typename Value>
struct LogSum : ExponentialSum<Value, 1> {
  using typename LogSum::ScanOperator::Inputs;
  using typename LogSum::ScanOperator::Position;
  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) { return State::of(x[0]); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs&) {
    return log_plus(state.sum, state.level);
  }
};

// From inputs (g, y, x), the sum over s up to t of g[s] * e^(x[t] - y[s]): the derivative of
// LogSum, in either mode. A term with an infinite y counts as zero.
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
    return Scaled<Value>{state.sum * with_phase_of(in[2], factor.mantissa), factor.exponent}
        .value();
  }
};

}  // namespace torch_ext
