// What a vector of lanes carries from one piece of a block to the next.
#pragma once

#include "cpu/kernels/scan/fast_paths/products.h"
#include "cpu/kernels/scan/fast_paths/sums.h"
#include "cpu/kernels/scan/loops/words.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

// The two parts of a scan's running state (see block.h), in the types of a FastPath or GeneralPath.
template <typename Op, typename Path>
struct Carry {
  using Tile = typename Path::Tile;
  using Total = typename Path::Total;
  using Check = typename Path::Check;

  Total prefix;  // The fold of the finished tiles.
  Tile tile;     // The fold of this tile so far.

  static TORCH_EXT_INLINE Total no_prefix() {
    Check unused;
    return Path::as_total(Op::identity(), unused);
  }

  TORCH_EXT_INLINE Total total() const { return Path::join(prefix, tile); }

  TORCH_EXT_INLINE void start_tile(Check& check) {
    prefix = as_prefix(total());
    check.settle_total(prefix);
    tile = Path::empty();
  }

  TORCH_EXT_INLINE void settle(Check& check, bool prefix_too) {
    if (prefix_too) check.settle_total(prefix);
    check.settle_tile(tile);
    check.see_step(static_cast<const typename Op::Value*>(nullptr), total(), tile);
  }

  // With a reset mask, each lane starts its tiles at different steps: where `age`, which counts
  // steps from the lane's last reset, is a multiple of kTile. `age` is negative in the first tile
  // of a segment, which is already set up. `last` must equal total().
  static constexpr int kFirstAge = -kTile - 1;
  TORCH_EXT_INLINE void start_step(Mask resets, Positions& age, Total last) {
    age = select(resets, Positions{}, age + 1);
    const Mask starts_tile = (age & (INT64_MIN + kTile - 1)) == 0;
    prefix = choose(resets, no_prefix(), choose(starts_tile, as_prefix(last), prefix));
    tile = choose(starts_tile, Path::empty(), tile);
  }

  static TORCH_EXT_INLINE Total as_prefix(Total total) {
    if constexpr (Path::kIsGeneral) return Op::normalize(total);
    return total;
  }
};

// The Carry of each vector of a block. It is stored in the fast path's form if its values are in
// that path's range, and otherwise in the general form.
template <typename Op>
class Progress {
 public:
  using State = typename Op::State;
  using Path = FastPath<Op>;
  using Fast = Carry<Op, Path>;
  using General = Carry<Op, GeneralPath<Op>>;

  static constexpr int kBytes = sizeof(Fast) + sizeof(General) + sizeof(Positions) + sizeof(bool);

  // In separate arrays, so that the usual case touches few cache lines.
  TORCH_EXT_INLINE explicit Progress(const Block& block)
      : fast(static_cast<Fast*>(block.progress)),
        age(reinterpret_cast<Positions*>(fast + block.vector_capacity)),
        general_(reinterpret_cast<General*>(age + block.vector_capacity)),
        is_fast_(reinterpret_cast<bool*>(general_ + block.vector_capacity)) {}

  TORCH_EXT_INLINE bool is_fast(int64_t v) const { return Path::kIsGeneral || is_fast_[v]; }

  TORCH_EXT_INLINE void set_fast(int64_t v, Fast carry) const {
    fast[v] = carry;
    if (!Path::kIsGeneral) is_fast_[v] = true;
  }

  __attribute__((noinline)) General get(int64_t v) const {
    if (!is_fast(v)) return general_[v];
    return {Op::normalize(Path::total_state(fast[v].prefix)),
            Op::normalize(Path::tile_state(fast[v].tile))};
  }

  // Stores the carry, and returns whether it is in the fast path's range.
  __attribute__((noinline)) bool set(int64_t v, const General& carry) const {
    typename Path::Check check;
    fast[v] = {Path::as_total(carry.prefix, check), Path::as_tile(carry.tile, check)};
    fast[v].settle(check, true);
    if (check.passed()) return is_fast_[v] = true;
    set_general(v, carry);
    return false;
  }

  TORCH_EXT_INLINE void set_general(int64_t v, const General& carry) const {
    general_[v] = carry;
    is_fast_[v] = false;
  }

  Fast* fast;
  Positions* age;  // Only with a reset mask: see Carry::start_step.

 private:
  General* general_;
  bool* is_fast_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
