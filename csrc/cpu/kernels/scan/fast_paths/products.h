// The fast paths of the products and recurrences. See contract.h.
//
// Arithmetic on plain doubles gives the same bits as on Scaled ones, as long as every value is a
// normal double. The ranges here ensure that for four steps with any float32 inputs.
#pragma once

#include "cpu/kernels/scan/fast_paths/contract.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// Bounds on an input's magnitude, from the range of float32. The parts of a complex product can
// cancel down to a factor's last bit, so in a double that bit must be worth at least 2^-149.
template <typename Value>
constexpr double kLeastInput = kIsReal<Value> ? 0x1p-150 : 0x1p-97;
constexpr double kGreatest = 0x1p128;

// times_power_of_two, but infinity stays itself whatever the power.
TORCH_EXT_INLINE Doubles shifted(Doubles x, Doubles k) {
#if defined(__AVX512F__)
  return _mm512_scalef_pd(x, k);
#else
  return select(magnitude(x) < kInfinity, times_power_of_two(x, k), x);
#endif
}
TORCH_EXT_INLINE Complex<Doubles> shifted(Complex<Doubles> z, Doubles k) {
  return {shifted(z.re, k), shifted(z.im, k)};
}

// Converts a normalized number to a plain double. If its exponent is too far from zero, the result
// is wrong but fails every range check here.
TORCH_EXT_INLINE Doubles plain(Scaled<Doubles> x) {
  return x.mantissa * power_of_two(clamp(x.exponent, -500, 500));
}
TORCH_EXT_INLINE Complex<Doubles> plain(Complex<Scaled<Doubles>> z) {
  return {plain(z.re), plain(z.im)};
}

// Checks that the first kChecked inputs are within those bounds, or are zero or not finite.
template <typename Value, int kChecked>
struct InputsLikeFloats : Unchecked {
  Sizes inputs;

  TORCH_EXT_INLINE void see_inputs(const Value* in) {
    repeat<kChecked>([&](int k) TORCH_EXT_INLINE_LAMBDA { inputs.add_finite(in[k]); });
  }
  TORCH_EXT_INLINE bool passed() const {
    return Unchecked::passed() && inputs.within(kLeastInput<Value>, kGreatest);
  }
};

// The operator's own state, normalized less often.
template <>
struct FastPath<Product<Doubles>> {
  using Op = Product<Doubles>;
  using Tile = Scaled<Doubles>;
  using Total = Tile;
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = true;

  struct Check : InputsLikeFloats<Doubles, 1> {
    TORCH_EXT_INLINE void settle_tile(Tile& tile) { tile = rescaled(tile, kGreatest); }
    TORCH_EXT_INLINE void settle_total(Total& total) { settle_tile(total); }

    template <bool kResets, typename Inputs, typename Carry>
    static TORCH_EXT_INLINE bool is_ordinary(const Inputs&, Carry, Carry after) {
      Sizes sizes;
      sizes.add_finite(after.tile.mantissa);
      if (kResets) sizes.add_finite(after.prefix.mantissa);
      return sizes.within(1 / kGreatest, kGreatest);
    }
  };

  static TORCH_EXT_INLINE Tile empty() { return unscaled(splat<Doubles>(1)); }
  static TORCH_EXT_INLINE Tile step(const Op&, Tile tile, const Doubles* x, Positions) {
    return tile * unscaled(x[0]);
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) { return total * tile; }
  static TORCH_EXT_INLINE Doubles project(const Op&, Total total, const Doubles*) {
    return shifted(total.mantissa, total.exponent);
  }
  static TORCH_EXT_INLINE Tile as_tile(Tile state, Check&) { return state; }
  static TORCH_EXT_INLINE Total as_total(Total state, Check&) { return state; }
  static TORCH_EXT_INLINE Tile tile_state(Tile tile) { return tile; }
  static TORCH_EXT_INLINE Total total_state(Total total) { return total; }
};

// A tile has no exponent, and the two parts of a total share one.
template <typename V>
struct FastPath<Product<Complex<V>>> {
  using Value = Complex<V>;
  using Op = Product<Value>;
  using State = typename Op::State;
  using Tile = Value;
  struct Total {
    Value mantissa;
    V exponent;
  };
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = true;

  struct Check : InputsLikeFloats<Value, 1> {
    Sizes parts;

    TORCH_EXT_INLINE void settle_tile(Tile tile) { parts.add_finite(tile); }
    TORCH_EXT_INLINE void settle_total(Total& total) {
      const V size = magnitude(total.mantissa);
      const V shift = rescaled(unscaled(select(size < kInfinity, size, V{})), 0x1p48).exponent;
      total = {times_real(total.mantissa, power_of_two(-shift)), total.exponent + shift};
      parts.add_finite(total.mantissa);
    }
    TORCH_EXT_INLINE bool passed() const {
      return Check::InputsLikeFloats::passed() && parts.within(1 / kGreatest, kGreatest);
    }
  };

  static TORCH_EXT_INLINE Tile empty() { return constant<Value>(1); }
  static TORCH_EXT_INLINE Tile step(const Op&, Tile tile, const Value* x, Positions) {
    return tile * x[0];
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) {
    return {total.mantissa * tile, total.exponent};
  }
  static TORCH_EXT_INLINE Value project(const Op&, Total total, const Value*) {
    return shifted(total.mantissa, total.exponent);
  }
  static TORCH_EXT_INLINE Tile as_tile(State state, Check&) { return plain(state); }
  static TORCH_EXT_INLINE Total as_total(State z, Check&) {
    const V exponent = select(z.re.mantissa == 0.0, z.im.exponent, z.re.exponent);
    z.re.exponent -= exponent;
    z.im.exponent -= exponent;
    return {plain(z), exponent};
  }
  static TORCH_EXT_INLINE State tile_state(Tile tile) { return unscaled(tile); }
  static TORCH_EXT_INLINE State total_state(Total z) {
    return {{z.mantissa.re, z.exponent}, {z.mantissa.im, z.exponent}};
  }
};

// A total is the state h itself, as a plain number.
//
// A product of small real gates soon underflows. When a tile's gate falls below kLeastGate, its
// mantissa is therefore raised to about that size, and its exponent keeps the difference. Totals
// use the mantissa alone. Check verifies that a raised gate adds nothing to the total, in which
// case the true gate would not either.
template <typename Value>
struct FastPath<Recurrence<Value>> {
  using Op = Recurrence<Value>;
  using State = typename Op::State;
  using V = LaneOf<Value>;
  static constexpr bool kReal = kIsReal<Value>;
  static constexpr bool kIsGeneral = false, kTakesAnyFloat = true;
  static constexpr double kLeastGate = 0x1p-200, kLeastGateExponent = -200;

  struct Tile {
    std::conditional_t<kReal, Scaled<V>, Value> gate;
    Value term;
  };
  using Total = Value;

  struct Check : InputsLikeFloats<Value, 2> {
    Sizes states;

    TORCH_EXT_INLINE void see_step([[maybe_unused]] const Value* in, Total total, Tile tile) {
      if constexpr (kReal) {
        this->holds &= (tile.gate.exponent == 0.0) | (bits_of(total) == bits_of(tile.term));
        if (in != nullptr) this->holds &= magnitude(in[1]) != kInfinity;
      }
    }
    TORCH_EXT_INLINE void settle_tile(Tile& tile) {
      if constexpr (kReal) tile.gate = raised(tile.gate);
      states.add_finite(factor(tile));
      states.add_finite(tile.term);
    }
    TORCH_EXT_INLINE void settle_total(Total total) { states.add_finite(total); }
    TORCH_EXT_INLINE bool passed() const {
      return Check::InputsLikeFloats::passed() &&
             states.within(kReal ? 0x1p-220 : 1 / kGreatest, kGreatest);
    }

    template <bool kResets, int kSteps, typename Carry>
    static TORCH_EXT_INLINE bool is_ordinary(const typename Op::Inputs (&in)[kSteps], Carry before,
                                             Carry after) {
      if constexpr (kReal) {
        Sizes sizes;
        sizes.add_if_negative(before.tile.gate.exponent);
        V gate = after.tile.gate.mantissa;
        if (kResets) {
          sizes.add(after.prefix);
          // An infinite gate leaves NaN here, even if its tile was dropped.
          repeat<kSteps - 1>(
              [&](int i) TORCH_EXT_INLINE_LAMBDA { gate = multiply_add(in[i][1], V{}, gate); });
        }
        sizes.add(gate);
        sizes.add(after.tile.term);
        return sizes.within(kLeastGate, kGreatest);
      }
      return false;
    }
  };

  static TORCH_EXT_INLINE Tile empty() { return tile_of(Op::identity()); }
  static TORCH_EXT_INLINE Tile step(const Op& op, Tile tile, const Value* in, Positions) {
    factor(tile) = factor(tile) * in[1];
    return {tile.gate, in[1] * tile.term + (op.transposed ? in[1] * in[0] : in[0])};
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) {
    return factor(tile) * total + tile.term;
  }
  static TORCH_EXT_INLINE Value project(const Op& op, Total h, const typename Op::Inputs& in) {
    if constexpr (!kReal) return op.project(total_state(h), in);
    if (op.transposed) h = h + in[0];
    return op.weighted ? h * in[2] : h;
  }

  static TORCH_EXT_INLINE Tile as_tile(State state, Check& check) {
    if constexpr (kReal) {
      const Scaled<V> gate = raised(state.gate);
      check.holds &= (state.from_positive == 0.0) & (magnitude(gate.mantissa) != kInfinity);
      return {gate, plain(state.term)};
    } else {
      return {plain(state.gate), plain(state.term)};
    }
  }
  static TORCH_EXT_INLINE Total as_total(State state, Check&) {
    return plain(Op::result_of(state));
  }
  static TORCH_EXT_INLINE State tile_state(Tile tile) {
    if constexpr (kReal) {
      return Op::affine(tile.gate, unscaled(tile.term));
    } else {
      return Op::affine(unscaled(tile.gate), unscaled(tile.term));
    }
  }
  static TORCH_EXT_INLINE State total_state(Total h) {
    return Op::affine(Op::identity().gate, unscaled(h));
  }

 private:
  static TORCH_EXT_INLINE Value& factor(Tile& tile) {
    if constexpr (kReal) {
      return tile.gate.mantissa;
    } else {
      return tile.gate;
    }
  }
  static TORCH_EXT_INLINE Tile tile_of(State state) {
    Tile tile{{}, mantissa_of(state.term)};
    factor(tile) = mantissa_of(state.gate);
    return tile;
  }

  // The same number, with an exponent of zero unless its mantissa would be below kLeastGate.
  static TORCH_EXT_INLINE Scaled<V> raised(Scaled<V> gate) {
    const V size = magnitude(gate.mantissa);
    const V lacking = smaller(exponent_of(size) + gate.exponent - kLeastGateExponent, V{});
    const V exponent = select(size > 0.0, lacking, V{});
    return {shifted(gate.mantissa, gate.exponent - exponent), exponent};
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
