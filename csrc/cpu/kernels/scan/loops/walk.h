// The inner loop: takes vectors of lanes through the steps of a piece, on the fast path.
#pragma once

#include "cpu/kernels/scan/loops/general_walk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

enum class Pass {
  Lines,            // The only pass, where lanes are lines.
  LinesWithResets,  // The same, with a reset mask.
  ShortLines,       // The same, where each line is one tile and has no initial or final value.
  Record,           // Where lanes are tiles, the first pass stores the state after each step,
  Replay,           // and the second combines those with each tile's prefix.
};

constexpr bool is_of_tiles(Pass pass) { return pass == Pass::Record || pass == Pass::Replay; }

template <typename Op, Pass kPass, typename Format>
class Walk {
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;
  using Path = FastPath<Op>;
  using Fast = Carry<Op, Path>;
  using Tile = typename Path::Tile;
  using Total = typename Path::Total;
  using Check = typename Path::Check;

  static constexpr int kSquare = Access<Value>::kSquare;
  static constexpr bool kOfTiles = is_of_tiles(kPass), kResets = kPass == Pass::LinesWithResets;
  static constexpr bool kShort = kPass == Pass::ShortLines;
  // Where grouping makes no difference, a whole segment is one tile and there is no prefix.
  static constexpr bool kOneTile = Op::kIsExact && !kOfTiles;
  // Whether a segment's last steps are taken as one partly masked square (see access.h), instead of
  // one by one.
  static constexpr bool kOnlySquares = Format::across == Known::No && Tuning<Op>::kUnrolls;

 public:
  // Each vector has `lanes` in use.
  TORCH_EXT_INLINE Walk(const Op& op, const Block& block, int lanes, bool writes)
      : streams_(op, block, lanes),
        progress_(block),
        block_(block),
        lanes_(lanes),
        writes_(kOfTiles ? kPass == Pass::Replay : kShort || writes),
        exclusive_(!Op::kWritesPositions && block.exclusive),
        has_initials_(Op::kTakesInitial && block.initials.data != nullptr),
        has_finals_(Op::kTakesInitial && !kOfTiles && !kShort && block.finals.data != nullptr),
        true_resets_(splat<Positions>(block.rows.resets_were_offsets ? 0 : -1)),
        direction_(splat<Positions>(block.reverse ? -1 : 1)) {}

  // Scans the piece for the vectors from v to `end`, the first of which starts at `lane`. `shift`
  // is the offset, in steps, of the current layer. `resets` is the piece's row of Block::resets.
  TORCH_EXT_INLINE void run(const Op& op, const Piece piece, int64_t shift, const uint32_t* resets,
                            int64_t lane, int64_t v, int64_t end) const {
    Stretch rest{v, lane, lanes_, shift + piece.begin, piece.count, piece.phase, writes_, {}};
    for (bool is_whole = true; rest.vector < end;) {
      // sweep makes no function calls, since those would spill the registers of its loop.
      const bool stopped = sweep(piece, resets, is_whole, is_whole ? end : rest.vector + 1, rest);
      if constexpr (kCanStop) {
        if (__builtin_expect(stopped, false)) {
          Stretch copy = rest;
          GeneralWalk<Op>::take_over(op, block_, copy);
          rest = copy;
          is_whole = false;
          if (kPass == Pass::Lines && rest.count > 0) continue;
          ++rest.vector;
          rest.first_lane += kLanes;
        }
        is_whole = true;
        rest.step = shift + piece.begin, rest.count = piece.count, rest.phase = piece.phase;
      }
    }
  }

 private:
  using Place = typename Streams<Op, Format>::Place;
  static constexpr bool kCanStop =
      !Path::kIsGeneral || (Op::kTakesInitial && kOnlySquares && !kOfTiles && !kShort);

  // Scans the stretch, which is the whole piece or the rest of it, for each vector from
  // stretch.vector to `end`. If the fast path stops early, returns true and sets the stretch to the
  // steps that this vector has left.
  TORCH_EXT_INLINE bool sweep(const Piece piece, const uint32_t* resets, bool is_whole, int64_t end,
                              Stretch& stretch) const {
    const bool is_fresh = kShort || kPass == Pass::Record ||
                          (!kOfTiles && is_whole && piece.starts_segment && !has_initials_);
    const bool is_kept = kPass == Pass::Record || (!kShort && !piece.ends_segment) || has_finals_;
    const int64_t position = block_.origin + (block_.reverse ? -piece.begin : piece.begin);
    int64_t &v = stretch.vector, &lane = stretch.first_lane;
    Place first = streams_.place_of(lane, stretch.step);
    for (; v < end; ++v, lane += kLanes, streams_.to_next_vector(first)) {
      Cursor at{first, stretch.count, stretch.phase, splat<Positions>(position), {}, {}, nullptr};
      if (kOfTiles) at.position += load<Positions>(block_.leads + lane);
      if (kOfTiles) at.states = static_cast<Tile*>(block_.states) + v * kTile;
      if (kResets || (kOfTiles && resets != nullptr)) at.resets = load_resets<Value>(resets + lane);
      if (kResets) {
        const Positions rows = make_vector<Positions>([](int i) { return i; });
        at.position += block_.rows.first + block_.rows.pitch * rows;
        at.age = piece.starts_segment ? splat<Positions>(Fast::kFirstAge) : progress_.age[v];
      }
      if (__builtin_expect(is_fresh || progress_.is_fast(v), true)) {
        Fast carry{Fast::no_prefix(), Path::empty()};
        if (!is_fresh) {
          carry.prefix = progress_.fast[v].prefix;
          if (kPass != Pass::Replay) carry.tile = progress_.fast[v].tile;
          if constexpr (kOneTile) carry = {Fast::no_prefix(), carry.total()};
        }
        take_all(at, carry);
        if (!is_kept && __builtin_expect(at.left == 0, true)) continue;
        progress_.set_fast(v, carry);
      }
      if (kResets) progress_.age[v] = at.age;
      if (kCanStop && __builtin_expect(at.left > 0, false)) {
        stretch = {v,       lane,     lanes_,  stretch.step + stretch.count - at.left,
                   at.left, at.phase, writes_, at.resets};
        return true;
      }
    }
    return false;
  }

  // The position of one vector of lanes within its piece.
  struct Cursor {
    Place place;
    int left, phase;
    Positions position;
    Positions resets, age;
    Tile* states;
  };

  // Stops early where the fast path fails.
  TORCH_EXT_INLINE void take_all(Cursor& at, Fast& carry) const {
    if constexpr (kOnlySquares) {
      // A masked square leaves the state past the last step, so it cannot give a final value.
      const int fewest = has_finals_ ? kSquare : 1;
      while (at.left >= fewest && take<kSquare>(at, carry, std::min(at.left, kSquare))) continue;
    } else {
      if constexpr (Tuning<Op>::kUnrolls) {
        while ((Format::across == Known::Yes || streams_.has_squares) && at.left >= kSquare) {
          if (!take<kSquare>(at, carry, kSquare)) return;
        }
      }
      while (at.left > 0 && take<1>(at, carry, 1)) continue;
    }
  }

  // Takes `count` steps, or changes nothing and returns false.
  template <int kSteps>
  TORCH_EXT_INLINE bool take(Cursor& kept_at, Fast& kept, int count) const {
    const Op& op = streams_.op;
    Cursor at = kept_at;
    Fast carry = kept;
    Inputs inputs[kSteps];
    streams_.template read<kSteps>(at.place, inputs, count);
    if (kPass != Pass::Replay && !(Path::kTakesAnyFloat && streams_.has_only_floats)) {
      Check check;
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { check.see_inputs(inputs[i]); });
      if (__builtin_expect(!check.passed(), false)) return false;
    }
    if (kPass == Pass::Lines && !kOneTile && __builtin_expect(at.phase == kTile, false)) {
      Check check;
      carry.start_tile(check);
      if (__builtin_expect(!check.passed(), false)) return false;
      at.phase = 0;
    }
    if (kPass == Pass::Record) op.on_reset(inputs[0], resets_at(at.resets, 0));

    const Fast before = carry;
    Tile tiles[kSteps];
    Total totals[kSteps + 1] = {total_of(carry)}, shown[kSteps];
    repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      if constexpr (kResets) {
        const Mask resets = resets_at(at.resets, i);
        op.on_reset(inputs[i], resets_at(at.resets & true_resets_, i));
        if (kOneTile) carry.tile = choose(resets, Path::empty(), carry.tile);
        if (!kOneTile) carry.start_step(resets, at.age, totals[i]);
      }
      shown[i] = kResets && __builtin_expect(exclusive_, false) ? total_of(carry) : totals[i];
      if constexpr (kPass == Pass::Replay) {
        carry.tile = *at.states++;
      } else {
        carry.tile = Path::step(op, carry.tile, inputs[i], at.position);
        at.position += direction_;
      }
      if (kPass == Pass::Record) *at.states++ = carry.tile;
      tiles[i] = carry.tile;
      totals[i + 1] = total_of(carry);
    });

    // In Replay the steps of a square share one normalization, so testing the last is enough.
    const Fast& first = kPass == Pass::Replay ? carry : before;
    if (__builtin_expect(!Check::template is_ordinary<kResets>(inputs, first, carry), false)) {
      Check check;
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        check.see_step(kPass == Pass::Replay ? nullptr : inputs[i], totals[i + 1], tiles[i]);
      });
      if (kPass != Pass::Replay) carry.settle(check, kResets);
      if (!check.passed()) return false;
    }

    if (writes_) {
      if (__builtin_expect(!exclusive_, true)) {
        repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { shown[i] = totals[i + 1]; });
      }
      write<kSteps>(at.place, shown, inputs, count);
    }
    at.left -= count;
    if (!kOneTile) at.phase += count;
    at.resets >>= kSteps;
    kept_at = at;
    kept = carry;
    return true;
  }

  static TORCH_EXT_INLINE Total total_of(Fast carry) {
    if constexpr (kOneTile) return carry.tile;
    return carry.total();
  }

  template <int kSteps>
  TORCH_EXT_INLINE void write(Place& place, const Total (&totals)[kSteps],
                              const Inputs (&inputs)[kSteps], int count) const {
    Steps<Value, kSteps> values;
    Steps<Positions, kSteps> positions;
    repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      values.step[i] = Path::project(streams_.op, totals[i], inputs[i]);
      if constexpr (Op::kWritesPositions) positions.step[i] = totals[i].position;
    });
    streams_.output.write(place.output, values, count);
    if constexpr (Op::kWritesPositions) streams_.positions.write(place.positions, positions, count);
  }

  // Held by value, so that the compiler knows that writing an output cannot change them.
  const Streams<Op, Format> streams_;
  const Progress<Op> progress_;
  const Block& block_;
  int lanes_;
  bool writes_, exclusive_, has_initials_, has_finals_;
  Positions true_resets_, direction_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
