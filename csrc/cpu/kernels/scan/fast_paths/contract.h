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
//   kTakesAnyFloat               whether every float32 input is in range, and so needs no check
//   kIsGeneral                   whether this is the operator itself (see GeneralPath)
//
// Where a check fails, the engine takes the same steps again with the operator itself.
#pragma once

#include "cpu/kernels/scan/loops/access.h"
#include "cpu/kernels/scan/tuning.h"
#include "math/scaled.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// The engine takes up to kSide steps at once, a "square" (see loops/access.h), and only then calls
// Check::settle_tile. The fast paths' ranges allow for four such steps.
static_assert(kSide <= 4);

// Tracks the least and greatest magnitude of some doubles, ignoring zeros. It compares the upper
// halves of their bits as integers, which is cheaper, and exact for bounds that are powers of two.
class Sizes {
 public:
  // Infinity and NaN are greater than any bound.
  TORCH_EXT_INLINE void add(Doubles x) { add_bits(bits_of(x) << 1, 0); }
  // Ignores infinity and NaN.
  TORCH_EXT_INLINE void add_finite(Doubles x) { add_bits(bits_of(x) << 1, kOneBinade); }
  TORCH_EXT_INLINE void add_finite(Complex<Doubles> z) { add_finite(z.re), add_finite(z.im); }
  // Counts x <= -1 as greater than any bound below 2^512, and ignores zero.
  TORCH_EXT_INLINE void add_if_negative(Doubles x) {
    greatest_ = larger(bit_cast<Words32>(x), greatest_);
  }

  // Whether all magnitudes are above `least` and below `most`. A `least` of zero is no bound.
  // Numbers given to add_finite must be below most / 2.
  TORCH_EXT_INLINE bool within(double least, double most) const {
    const auto low = bit_cast<Words32>(splat<Bits>(bit_cast<uint64_t>(least) << 1));
    const auto high = bit_cast<Words32>(splat<Bits>((bit_cast<uint64_t>(most) << 1) - 1));
    if (__builtin_constant_p(greatest_) || least == 0) return all_lanes(greatest_ <= high);
#if defined(__AVX512F__)
    return _kortestz_mask16_u8(
        _mm512_cmplt_epu32_mask(bit_cast<__m512i>(least_), bit_cast<__m512i>(low)),
        _mm512_cmpgt_epu32_mask(bit_cast<__m512i>(greatest_), bit_cast<__m512i>(high)));
#else
    return all_lanes((least_ >= low) & (greatest_ <= high));
#endif
  }

 private:
  using Bits = Vector<uint64_t>;
  using Words32 = Vector<uint32_t>;
  static constexpr uint64_t kOneBinade = uint64_t{1} << 53;

  // Subtracting one wraps zero to the top, so it is never the least. Adding a step of kOneBinade
  // wraps infinity and NaN to the bottom, so they are never the greatest.
  TORCH_EXT_INLINE void add_bits(Bits unsigned_bits, uint64_t step) {
    least_ = smaller(bit_cast<Words32>(unsigned_bits - 1), least_);
    greatest_ = larger(bit_cast<Words32>(unsigned_bits + step), greatest_);
  }

  Words32 least_ = ~Words32{}, greatest_{};
};

// A Check that always passes. The fast paths' checks derive from it and override what they need.
struct Unchecked {
  Mask holds = Doubles{} == Doubles{};

  // Sees the inputs of a step. Skipped if they are float32 and the path has kTakesAnyFloat.
  template <typename Value>
  TORCH_EXT_INLINE void see_inputs(const Value*) {}
  // Sees the results of a step. `inputs` is null if they were seen before.
  template <typename Value, typename Total, typename Tile>
  TORCH_EXT_INLINE void see_step(const Value* /*inputs*/, Total, Tile) {}
  // These see a tile or a total after a square of steps, and may bring its fields back in range.
  template <typename Tile>
  TORCH_EXT_INLINE void settle_tile(Tile&) {}
  template <typename Total>
  TORCH_EXT_INLINE void settle_total(Total&) {}

  // A quick test of a whole square. If it passes, see_step, settle_tile and settle_total are
  // skipped. Only with kResets can the prefix have changed, or a tile have been dropped, within the
  // square.
  template <bool kResets, typename Inputs, typename Carry>
  static TORCH_EXT_INLINE bool is_ordinary(const Inputs&, Carry /*before*/, Carry /*after*/) {
    return false;
  }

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
