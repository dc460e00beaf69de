// Cheaper forms of the operators, for ordinary values. An operator that has none here still works.
//
// A fast path gives exactly its operator's bits while values stay in some range. It leaves out the
// fields of the state that are constant there, and normalizes less often. FastPath<Op> defines:
//
//   Tile, Total                  the fold of a tile so far, and the fold from the segment's start
//   empty()                      the Tile of no elements
//   step(op, tile, inputs, t)    the tile with one more element
//   join(total, tile)            the Total at the end of the tile
//   project(op, total, inputs)   the output
//   as_tile(state, check), as_total(state, check), tile_state(tile), total_state(total)
//                                conversions from and to the operator's State
//   Check                        is shown the values as they pass, and tells if all were in range
//
// Where a check fails, the engine takes the same steps again with the operator itself.
#pragma once

#include "cpu/kernels/scan/access.h"
#include "cpu/kernels/scan/tuning.h"
#include "math/scaled.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// The most steps between two calls of Check::settle_tile. The ranges below allow for this many.
constexpr int kStepsUnchecked = 4;

// The least and greatest size among some numbers. It ignores zeros, infinities and NaN.
class Sizes {
 public:
  // One step off in its bits, zero or infinity becomes NaN, which loses every comparison.
  TORCH_EXT_INLINE void add(Doubles x) {
    least_ = smaller(bit_cast<Doubles>(bits_of(magnitude(x)) - 1), least_);
    greatest_ = larger(bit_cast<Doubles>(bits_of(magnitude(x)) + 1), greatest_);
  }
  TORCH_EXT_INLINE void add(Complex<Doubles> z) { add(z.re), add(z.im); }

  TORCH_EXT_INLINE Mask below(double most) const { return greatest_ < most; }
  TORCH_EXT_INLINE Mask within(double least, double most) const {
    return (least_ > least) & below(most);
  }

 private:
  Doubles least_ = splat<Doubles>(1), greatest_ = splat<Doubles>(1);
};

// A check that finds no fault. Those below override what they need to.
struct Unchecked {
  Mask holds = Doubles{} == Doubles{};

  // Not called where all are floats and the path has kTakesAnyFloat.
  template <typename Value>
  TORCH_EXT_INLINE void see_inputs(const Value*) {}
  // After each step. With kResets, the tile may be dropped before it is settled.
  template <bool kResets, typename Value, typename Total, typename Tile>
  TORCH_EXT_INLINE void see_step(const Value* /*inputs*/, Total, Tile) {}
  // These two may also bring the fields back in range.
  template <typename Tile>
  TORCH_EXT_INLINE void settle_tile(Tile&) {}
  template <typename Total>
  TORCH_EXT_INLINE void settle_total(Total&) {}

  TORCH_EXT_INLINE bool passed() const { return all_lanes(holds); }
};

// The operator itself, in the form of a fast path.
template <typename Op>
struct GeneralPath {
  using State = typename Op::State;
  using Tile = State;
  using Total = State;
  using Check = Unchecked;
  static constexpr bool kIsGeneral = true, kTakesAnyFloat = true;

  static TORCH_EXT_INLINE Tile empty() { return Op::identity(); }
  static TORCH_EXT_INLINE Tile step(const Op& op, Tile tile, const typename Op::Inputs& in,
                                    Positions t) {
    return Op::normalize(Op::combine(tile, op.lift(in, t)));
  }
  static TORCH_EXT_INLINE Total join(Total total, Tile tile) { return Op::combine(total, tile); }
  static TORCH_EXT_INLINE auto project(const Op& op, Total total, const typename Op::Inputs& in) {
    return op.project(total, in);
  }
  static TORCH_EXT_INLINE Tile as_tile(State state, Check&) { return state; }
  static TORCH_EXT_INLINE Total as_total(State state, Check&) { return state; }
  static TORCH_EXT_INLINE State tile_state(Tile tile) { return tile; }
  static TORCH_EXT_INLINE State total_state(Total total) { return total; }
};

template <typename Op>
struct FastPath : GeneralPath<Op> {};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
