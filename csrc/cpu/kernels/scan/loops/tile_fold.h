// Between the two passes over a line's tiles: folds their totals in order, to give each its prefix.
// The fold repeats one value in every lane and uses the same vector code as when lanes are lines,
// so it gives the same bits.
#pragma once

#include "cpu/kernels/scan/loops/general_walk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename Op>
class TileFold {
  using State = typename Op::State;
  using Value = typename Op::Value;
  using Path = FastPath<Op>;
  using General = Carry<Op, GeneralPath<Op>>;

 public:
  // Lane i has tiles[i].
  TileFold(const Op& op, const Block& block, const Piece* tiles)
      : op_(op),
        block_(block),
        tiles_(tiles),
        progress_(block),
        is_segmented_(block.resets != nullptr ||
                      tiles[0].segment != tiles[block.width - 1].segment) {}

  // Moves `prefix` past the block.
  void run(State& prefix) const {
    for (int64_t v = 0; v * kLanes < block_.width; ++v) {
      if (!fold_fast(prefix, v)) fold_general(prefix, v);
      if constexpr (Op::kTakesInitial) {
        if (block_.finals.data != nullptr) write_finals(v);
      }
    }
  }

 private:
  // Stores `prefix` as the prefix of tile `line` of vector v, and then advances it past that tile.
  template <typename AnyPath>
  TORCH_EXT_INLINE void fold(typename AnyPath::Total& prefix, Carry<Op, AnyPath>& lanes, int64_t v,
                             typename AnyPath::Check& check, int line) const {
    using One = Carry<Op, AnyPath>;
    const int64_t t = v * kLanes + line;
    const int lane = Access<Value>::lane_of_line(line);
    if (t >= block_.width) return set_lane(lanes.prefix, lane, One::no_prefix());
    if (Op::kTakesInitial && block_.initials.data != nullptr) {
      if (tiles_[t].starts_segment)
        prefix = AnyPath::as_total(state_before(t), check), check.settle_total(prefix);
    } else if (is_segmented_) {
      // Segments of random lengths would mispredict a branch.
      prefix = choose(splat<Positions>(tiles_[t].starts_segment) != 0, One::no_prefix(), prefix);
    } else if (__builtin_expect(tiles_[t].starts_segment, false)) {
      prefix = One::no_prefix();
    }
    set_lane(lanes.prefix, lane, prefix);
    One one{prefix, get_lane(lanes.tile, lane)};
    check.see_step(static_cast<const Value*>(nullptr), one.total(), one.tile);
    one.start_tile(check);
    prefix = one.prefix;
  }

  TORCH_EXT_INLINE bool fold_fast(State& kept, int64_t v) const {
    if (!progress_.is_fast(v)) return false;
    typename Path::Check check;
    auto prefix = Path::as_total(tiles_[v * kLanes].starts_segment ? Op::identity() : kept, check);
    check.settle_total(prefix);
    repeat<kLanes>(
        [&](int line) TORCH_EXT_INLINE_LAMBDA { fold(prefix, progress_.fast[v], v, check, line); });
    if (!check.passed()) return false;
    kept = Op::normalize(Path::total_state(prefix));
    return true;
  }

  void fold_general(State& prefix, int64_t v) const {
    if constexpr (!Path::kIsGeneral) {
      General lanes = progress_.get(v);
      Unchecked unused;
      _Pragma("GCC unroll 1") for (int line = 0; line < kLanes; ++line)
          fold(prefix, lanes, v, unused, line);
      lanes.tile = Op::identity();
      // The second pass can stay on the fast path only if the first did.
      progress_.is_fast(v) ? void(progress_.set(v, lanes)) : progress_.set_general(v, lanes);
    }
  }

  __attribute__((noinline)) State state_before(int64_t t) const {
    if constexpr (Op::kTakesInitial) {
      if (!tiles_[t].is_reset) return get_lane(GeneralWalk<Op>::initial(op_, block_, t, 0, 1), 0);
    }
    return Op::identity();
  }

  // The lane of a short tile is scanned past the tile's end, so its final value comes from the
  // state at an earlier step.
  __attribute__((noinline)) void write_finals(int64_t v) const {
    const int lanes = static_cast<int>(std::min<int64_t>(kLanes, block_.width - v * kLanes));
    for (int line = 0; line < lanes; ++line) {
      const int64_t t = v * kLanes + line;
      if (!tiles_[t].ends_segment) continue;
      General carry{progress_.get(v).prefix, Op::identity()};
      if (progress_.is_fast(v)) {
        const auto* states = static_cast<const typename Path::Tile*>(block_.states) + v * kTile;
        carry.tile = Op::normalize(Path::tile_state(states[tiles_[t].count - 1]));
      } else if constexpr (!Path::kIsGeneral) {
        const Stretch tile{v,
                           v * kLanes,
                           lanes,
                           0,
                           tiles_[t].count,
                           0,
                           false,
                           splat<Positions>(tiles_[t].is_reset)};
        GeneralWalk<Op>::take(op_, block_, tile, carry, nullptr);
      }
      const State total = carry.total();
      GeneralWalk<Op>::write_final(op_, block_, t, 0, 1,
                                   get_lane(total, Access<Value>::lane_of_line(line)));
    }
  }

  const Op& op_;
  const Block& block_;
  const Piece* tiles_;
  const Progress<Op> progress_;
  const bool is_segmented_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
