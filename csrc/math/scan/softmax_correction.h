#pragma once

#include "math/scan/log_sum.h"

namespace torch_ext {

// Below this size, rounding a logarithm changes its exponential by at most 8 epsilons.
constexpr double kCorrectedFrom = 32;

// Corrects the gradient g for the rounding of y, the output of LogSum over x. From inputs (g, y, x)
// it gives g * e^(y - the unrounded y). SoftmaxSum takes y to be exact, but two terms of -1e30
// round to the same y as one does, and would each get the whole gradient. A small or infinite y
// leaves g as it is.
template <typename Value>
struct SoftmaxCorrection : ExponentialSum<Value, 3> {
  using typename SoftmaxCorrection::ScanOperator::Inputs;
  using typename SoftmaxCorrection::ScanOperator::Position;
  using V = LaneOf<Value>;
  using State = Exponentials<Value>;
  static constexpr bool kTakesInitial = true;

  static TORCH_EXT_INLINE State start(Value initial) { return State::of(initial); }
  static TORCH_EXT_INLINE Value final_value(State state) { return state.sum; }

  static TORCH_EXT_INLINE State lift(const Inputs& in, Position) { return State::of(in[2]); }
  static TORCH_EXT_INLINE Value project(State state, const Inputs& in) {
    const V y = real_part(in[1]);
    const auto is_kept = (magnitude(y) < kCorrectedFrom) | (magnitude(y) == kInfinity);
    if (Lanes<V>::all(is_kept)) return in[0];
    // Only the real part is large, so the angles of y and of the sum agree.
    const V rounded = Exponentials<V>::exp(y, clamp(y - state.level, -256, 256));
    return select(is_kept, in[0], times_real(in[0], rounded / modulus(state.sum)));
  }

 private:
  static TORCH_EXT_INLINE V modulus(V x) { return x; }
  static TORCH_EXT_INLINE V modulus(Complex<V> z) {
    return Lanes<V>::each([](double re, double im) { return ::hypot(re, im); }, z.re, z.im);
  }
};

}  // namespace torch_ext
