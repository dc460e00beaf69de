// The inner loop: takes vectors of lanes through the steps of a piece, on the fast path.
#pragma once

#include "cpu/kernels/scan/general_walk.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

enum class Pass {
  Lines,            // The only pass, where lanes are lines.
  LinesWithResets,  // The same, with a reset mask.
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

  static constexpr int kSquare = Access<Value>::kSquare;
  static constexpr bool kOfTiles = is_of_tiles(kPass), kResets = kPass == Pass::LinesWithResets;
  // Where grouping makes no difference, a whole segment is one tile and there is no prefix.
  static constexpr bool kOneTile = Op::kIsExact && !kOfTiles;
  // Then a segment's last steps are a square that is partly masked, and not single steps.
  static constexpr bool kOnlySquares = Format::across == Known::No;

 public:
  // Each vector has `lanes` in use.
  TORCH_EXT_INLINE Walk(const Op& op, const Block& block, int lanes, bool writes)
      : streams_(op, block, lanes),
        progress_(block),
        block_(block),
        lanes_(lanes),
        writes_(kOfTiles ? kPass == Pass::Replay : writes),
        exclusive_(!Op::kWritesPositions && block.exclusive),
        has_initials_(Op::kTakesInitial && block.initials.data != nullptr),
        has_finals_(Op::kTakesInitial && !kOfTiles && block.finals.data != nullptr),
        direction_(splat<Positions>(block.reverse ? -1 : 1)) {}

  // For the vectors from v to `end`, the first of which starts at `lane`. The piece lies `shift`
  // steps on, in a later layer. `resets` is the piece's row of Block::resets.
  TORCH_EXT_INLINE void run(const Op& op, const Piece piece, int64_t shift, const uint32_t* resets,
                            int64_t lane, int64_t v, int64_t end) const {
    const bool is_fresh =
        kPass == Pass::Record || (!kOfTiles && piece.starts_segment && !has_initials_);
    const bool is_kept = kPass == Pass::Record || !piece.ends_segment || has_finals_;
    const int64_t last_step = shift + piece.begin + piece.count;
    Place first = streams_.place_of(lane, shift + piece.begin);
    const int64_t position = block_.origin + (block_.reverse ? -piece.begin : piece.begin);
    for (; v < end; ++v, lane += kLanes, streams_.to_next_vector(first)) {
      Cursor at{first, piece.count, piece.phase, splat<Positions>(position), {}, {}, nullptr};
      if (kOfTiles) at.position += load<Positions>(block_.leads + lane);
      if (kOfTiles) at.states = static_cast<Tile*>(block_.states) + v * kTile;
      if (kResets || (kOfTiles && resets != nullptr)) at.resets = load_resets<Value>(resets + lane);
      if (kResets)
        at.age = piece.starts_segment ? splat<Positions>(Fast::kFirstAge) : progress_.age[v];

      Fast carry{Fast::no_prefix(), Path::empty()};
      for (bool resumes = !is_fresh;; resumes = true) {
        if (__builtin_expect(!resumes || progress_.is_fast(v), true)) {
          if (resumes) carry = progress_.fast[v];
          if (kPass == Pass::Replay) carry.tile = Path::empty();
          if constexpr (kOneTile) {
            if (resumes) carry = {Fast::no_prefix(), carry.total()};
          }
          take_all(at, carry);
          if (!is_kept && at.left == 0) break;
          progress_.set_fast(v, carry);
        }
        if (kResets) progress_.age[v] = at.age;
        if constexpr (!Path::kIsGeneral || (Op::kTakesInitial && kOnlySquares && !kOfTiles)) {
          if (__builtin_expect(at.left == 0, true)) break;
          Stretch rest{v, lane, lanes_, last_step - at.left, at.left, at.phase, writes_, at.resets};
          GeneralWalk<Op>::take_over(op, block_, rest);
          if (kOfTiles || kResets || rest.count == 0) break;
          at.place = streams_.place_of(lane, last_step - rest.count);
          at.left = rest.count;
          at.phase = rest.phase;
        } else {
          break;
        }
      }
    }
  }

 private:
  using Place = typename Streams<Op, Format>::Place;

  // One vector's next step.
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
      // A masked square leaves a state that is past the end.
      const int fewest = has_finals_ ? kSquare : 1;
      while (at.left >= fewest && take<kSquare>(at, carry, std::min(at.left, kSquare))) continue;
    } else {
      while (streams_.has_squares && at.left >= kSquare) {
        if (!take<kSquare>(at, carry, kSquare)) return;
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
    typename Path::Check check;
    Inputs inputs[kSteps];
    streams_.template read<kSteps>(at.place, inputs, count);
    if (kPass == Pass::Lines && !kOneTile && at.phase == kTile) {
      carry.start_tile(check);
      at.phase = 0;
    }
    if (kPass == Pass::Record) op.on_reset(inputs[0], resets_at(at.resets, 0));

    const auto total = [&]() TORCH_EXT_INLINE_LAMBDA {
      if constexpr (kOneTile)
        return carry.tile;
      else
        return carry.total();
    };
    Total last = total(), totals[kSteps + 1] = {last};
    repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      if constexpr (kResets) {
        const Mask resets = resets_at(at.resets, i);
        op.on_reset(inputs[i], resets);
        if (kOneTile) carry.tile = choose(resets, Path::empty(), carry.tile);
        if (!kOneTile) carry.start_step(resets, at.age, last);
        if (__builtin_expect(exclusive_, false)) totals[i + 1] = total();
      }
      if constexpr (kPass == Pass::Replay) {
        carry.tile = *at.states++;
      } else {
        carry.tile = Path::step(op, carry.tile, inputs[i], at.position);
        at.position += direction_;
        if (i % kStepsUnchecked == kStepsUnchecked - 1 || i == kSteps - 1) {
          check.settle_tile(carry.tile);
          if (kResets) check.settle_total(carry.prefix);
        }
      }
      if constexpr (kPass == Pass::Record) {
        *at.states++ = carry.tile;
      } else {
        last = total();
        check.template see_step<kResets>(inputs[i], last, carry.tile);
        if (!kResets || __builtin_expect(!exclusive_, true)) totals[i + 1] = last;
      }
    });
    if (kPass != Pass::Replay && !(Path::kTakesAnyFloat && streams_.has_only_floats)) {
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { check.see_inputs(inputs[i]); });
    }
    if (__builtin_expect(!check.passed(), false)) return false;

    if (writes_) write<kSteps>(at.place, totals, inputs, count);
    at.left -= count;
    if (!kOneTile) at.phase += count;
    at.resets >>= kSteps;
    kept_at = at;
    kept = carry;
    return true;
  }

  // totals[i + 1] is the fold up to step i, or with a reset mask whatever that step shows.
  template <int kSteps>
  TORCH_EXT_INLINE void write(Place& place, Total (&totals)[kSteps + 1],
                              const Inputs (&inputs)[kSteps], int count) const {
    if (!kResets && __builtin_expect(exclusive_, false)) {
      repeat_downwards<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { totals[i + 1] = totals[i]; });
    }
    Steps<Value, kSteps> values;
    Steps<Positions, kSteps> positions;
    repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
      values.step[i] = Path::project(streams_.op, totals[i + 1], inputs[i]);
      if constexpr (Op::kWritesPositions) positions.step[i] = totals[i + 1].position;
    });
    streams_.output.write(place.output, values, count);
    if constexpr (Op::kWritesPositions) streams_.positions.write(place.positions, positions, count);
  }

  // Copies, which no store can alias.
  const Streams<Op, Format> streams_;
  const Progress<Op> progress_;
  const Block& block_;
  int lanes_;
  bool writes_, exclusive_, has_initials_, has_finals_;
  Positions direction_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
