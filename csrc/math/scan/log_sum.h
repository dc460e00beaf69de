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

  static TORCH_EXT_INLINE auto is_on_level_zero(Value x) {
    return magnitude(real_part(x)) < kStep / 2;
  }

  // e^x.
  template <bool kLevelZero>
  static TORCH_EXT_INLINE Exponentials of(Value x) {
    V level = splat<V>(0), rest = real_part(x);
    if constexpr (!kLevelZero) {
      // From 2^59 on, infinities included, the logarithm of a sum is lost in rounding.
      const auto huge = magnitude(rest) >= 0x1p59;
      level = select(huge, rest, (rest + 0x1.8p52 * kStep) - 0x1.8p52 * kStep);
      rest = select(huge, splat<V>(0), rest - level);
    }
    const Scaled<V> term = scaled_exp(rest);
    return {with_phase_of(x, term.mantissa * power_of_two(term.exponent)), level};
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
  static constexpr int kCost = 12;
  static constexpr bool kHasPlainCase = true;
  static constexpr bool kIdentityIsPlain = false;

  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE State identity() { return State::none(); }
  static TORCH_EXT_INLINE State combine(State first, State then) { return first + then; }
  static TORCH_EXT_INLINE Value compress(State state) { return state.sum; }
  static TORCH_EXT_INLINE State expand(Value sum) { return {sum, splat<LaneOf<Value>>(0)}; }
};

template <typename Value>
struct LogSum : ExponentialSum<Value, 1> {
  using typename LogSum::ScanOperator::Inputs;
  using typename LogSum::ScanOperator::Position;
  using State = Exponentials<Value>;

  static TORCH_EXT_INLINE auto is_plain(const Inputs& x) { return State::is_on_level_zero(x[0]); }
  template <bool kPlain>
  static TORCH_EXT_INLINE State lift(const Inputs& x, Position) {
    return State::template of<kPlain>(x[0]);
  }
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

  static TORCH_EXT_INLINE auto is_plain(const Inputs& in) { return State::is_on_level_zero(in[1]); }
  template <bool kPlain>
  static TORCH_EXT_INLINE State lift(const Inputs& in, Position) {
    const State weight = State::template of<kPlain>(-in[1]);
    if constexpr (kPlain) return {weight.sum * in[0], weight.level};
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
