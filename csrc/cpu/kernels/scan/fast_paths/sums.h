// The fast paths of the sums. See contract.h.
#pragma once

#include "cpu/kernels/scan/fast_paths/contract.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// One double is enough while no finite term is huge.
template <typename Value>
struct FastPath<DoubleSum<Value>> {
  using Op = DoubleSum<Value>;
  using State = typename Op::State;
  using Tile = Value;
  using Total = Value;
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = true;

  struct Check : Unchecked {
    Sizes terms;

    TORCH_EXT_INLINE void see_inputs(const Value* x) { terms.add_finite(x[0]); }
    TORCH_EXT_INLINE bool passed() const {
      return Unchecked::passed() && terms.within(0, Op::kHuge);
    }
  };

  static TORCH_EXT_INLINE Tile empty() { return constant<Value>(0); }
  static TORCH_EXT_INLINE Tile step(const Op&, Tile tile, const Value* x, Positions) {
    return tile + x[0];
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) { return total + tile; }
  static TORCH_EXT_INLINE Value project(const Op&, Total total, const Value*) { return total; }

  static TORCH_EXT_INLINE Total as_total(State state, Check& check) {
    check.holds &= is_zero_or_within(part(state.huge, true), 0, 0);
    return Op::final_value(state);
  }
  static TORCH_EXT_INLINE State total_state(Total total) {
    return {part(total, true), part(total, false)};
  }
  static TORCH_EXT_INLINE Tile as_tile(State state, Check& check) { return as_total(state, check); }
  static TORCH_EXT_INLINE State tile_state(Tile tile) { return total_state(tile); }

 private:
  static TORCH_EXT_INLINE Doubles part(Doubles x, bool finite) {
    const Mask is_finite = magnitude(x) < kInfinity;
    return select(finite ? is_finite : ~is_finite, x, -Doubles{});
  }
  static TORCH_EXT_INLINE Complex<Doubles> part(Complex<Doubles> z, bool finite) {
    return {part(z.re, finite), part(z.im, finite)};
  }
};

// For loops/exact_walk.h. `Cheaper` is a faster operator with the same State, and held() tells
// whether it gave the same results as Op. held() is given the states before and after at most 2^20
// inputs, and the OR of those inputs' bits.
template <typename Op>
struct ExactShortcut {
  using Cheaper = Op;
};

template <typename Value>
struct ExactShortcut<CheckedSum<Value>> {
  using Cheaper = Sum<Value>;
  using State = typename Cheaper::State;

  static TORCH_EXT_INLINE bool held(const CheckedSum<Value>& op, State before, State after,
                                    Value bits) {
    return all_lanes((bits >> 40 == 0) & ((before.total | after.total) >= 0) &
                     (after.total <= op.limit));
  }
};

// Passes NaN and magnitudes below 128, for which Exponentials::level (math/scan/log_sum.h) is 0.
struct OnLevelZero : Unchecked {
  Doubles greatest{};

  TORCH_EXT_INLINE void see(Doubles x) { greatest = larger(magnitude(x), greatest); }
  TORCH_EXT_INLINE bool passed() const { return all_lanes(holds & (greatest < 128.0)); }
};

// Assumes that every term's level is zero. A real -inf, the usual padding, is a term of zero there.
template <typename Value>
struct FastPath<LogSum<Value>> {
  using Op = LogSum<Value>;
  using State = typename Op::State;
  using Tile = typename Op::Terms;
  using Total = Tile;
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = false;

  static TORCH_EXT_INLINE Mask is_padding(Value x) {
    return kIsReal<Value> ? real_part(x) == -kInfinity : Mask{};
  }

  struct Check : OnLevelZero {
    TORCH_EXT_INLINE void see_inputs(const Value* x) {
      see(select(is_padding(x[0]), Doubles{}, real_part(x[0])));
    }
  };

  static TORCH_EXT_INLINE Tile empty() { return Op::identity().terms; }
  static TORCH_EXT_INLINE Tile step(const Op&, Tile tile, const Value* x, Positions) {
    const Value term = Op::Term::exp(x[0], real_part(x[0]));
    return tile + Tile::of(x[0], select(is_padding(x[0]), constant<Value>(0), term));
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) { return total + tile; }
  static TORCH_EXT_INLINE Value project(const Op&, Total total, const Value*) {
    return total.log();
  }

  static TORCH_EXT_INLINE Total as_total(State state, Check& check) {
    const auto [largest, top, others] = state.terms;
    const Doubles sum = real_part(top + others);
    const Mask is_empty = is_padding(largest) | (magnitude(top) == 0.0);
    check.holds &= (state.level == 0.0) | is_empty | (sum != sum);
    const Doubles kept = select(is_empty, Doubles{}, splat<Doubles>(1));  // NaN survives either.
    return {largest, times_real(top, kept), times_real(others, kept)};
  }
  static TORCH_EXT_INLINE State total_state(Total total) {
    return {total, select(magnitude(total.top) == 0.0, splat<Doubles>(-kInfinity), Doubles{})};
  }
  static TORCH_EXT_INLINE Tile as_tile(State state, Check& check) { return as_total(state, check); }
  static TORCH_EXT_INLINE State tile_state(Tile tile) { return total_state(tile); }
};

// Assumes that the state's level is zero, or -inf before the first term.
template <typename Value>
struct FastPath<SoftmaxSum<Value>> : GeneralPath<SoftmaxSum<Value>> {
  using Op = SoftmaxSum<Value>;
  using State = typename Op::State;
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = false;

  struct Check : OnLevelZero {
    TORCH_EXT_INLINE void see_inputs(const Value* in) { see(real_part(in[1])); }
  };

  static TORCH_EXT_INLINE State step(const Op&, State tile, const Value* in, Positions) {
    return {tile.sum + State::exp(-in[1], -real_part(in[1])) * in[0], Doubles{}};
  }
  static TORCH_EXT_INLINE State join(State total, State tile) {
    return {total.sum + tile.sum, larger(total.level, tile.level)};
  }
  static TORCH_EXT_INLINE State as_total(State state, Check& check) {
    check.holds &= (state.level == 0.0) | (state.level == -kInfinity);
    return state;
  }
  static TORCH_EXT_INLINE State as_tile(State state, Check& check) {
    return as_total(state, check);
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
