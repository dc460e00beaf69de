// Takes vectors of lanes through the steps of a piece.
#pragma once

#include "cpu/kernels/scan/access.h"
#include "cpu/kernels/scan/fast_path.h"
#include "cpu/kernels/scan/tuning.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename State>
struct Progress {
  State prefix;   // The fold of the finished tiles.
  State running;  // The fold of this tile so far.
  bool is_plain;  // Whether the operator's shortcut has held for this tile so far.
};

enum class Pass {
  Write,       // Of any piece of some lines.
  WriteWhole,  // Of a whole segment with no initial value, which needs no progress.
  Skip,        // Makes the same progress with no outputs.
  Record,      // Skips through tiles, and leaves their states...
  Replay,      // ...from which this writes.
};

constexpr bool is_of_tiles(Pass pass) { return pass == Pass::Record || pass == Pass::Replay; }

// The last of several inputs is a weight or an index, which is often wider than the others.
template <typename Op>
constexpr int kUniformInputs = std::max(Op::kInputs - 1, 1);

template <typename Op>
using PlainOf = decltype(FastPath<Op>::compress(typename Op::State{}));

template <typename Op, Pass kPass, typename Format = AnyFormat>
class Walk {
  using State = typename Op::State;
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;
  using Position = typename Op::Position;
  using Plain = PlainOf<Op>;

  static constexpr bool kWrites = kPass != Pass::Skip && kPass != Pass::Record;
  static constexpr bool kWhole = kPass == Pass::WriteWhole;
  // Where grouping makes no difference, a tile goes on from its prefix, which spares each output
  // a combination.
  static constexpr bool kContinues = Op::kIsExact && (kPass == Pass::Write || kWhole);

 public:
  // Each vector has `lanes` in use.
  TORCH_EXT_INLINE Walk(const Op& op, const Block& block, int lanes)
      : op_(op),
        block_(block),
        lanes_(lanes),
        exclusive_(!Op::kWritesPositions && block.exclusive),
        direction_(splat<Position>(block.reverse ? -1 : 1)),
        output_(block.output, lanes),
        positions_(block.positions, lanes) {
    has_squares_ =
        !kWrites || (output_.has_squares() && (!Op::kWritesPositions || positions_.has_squares()));
    repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
      input_[k] = {block.input[k], lanes, k >= kUniformInputs<Op>};
      if (Tuning<Op>::reads(op_, k)) has_squares_ &= input_[k].has_squares();
      if (k < 2) has_wide_input_ |= !input_[k].is_narrow();
    });
  }

  // For each vector from the one at `lane`. The piece lies `shift` steps on, in a later layer.
  TORCH_EXT_INLINE void run(const Piece piece, int64_t shift, int64_t lane, int64_t vectors,
                            Progress<State>* kept) const {
    const int64_t end = shift + piece.begin + piece.count;
    const bool starts_tile = kWhole || is_of_tiles(kPass) || piece.phase == 0;
    const bool ends_tile = piece.phase + piece.count == kTile && !piece.ends_segment;
    Place first = place_of(lane, shift + piece.begin);
    first.position += block_.origin + (block_.reverse ? -piece.begin : piece.begin);
    for (; vectors > 0; --vectors, ++kept, lane += kLanes, to_next_vector(first)) {
      State prefix = kWhole ? op_.identity() : kept->prefix;
      State running = kContinues ? prefix : op_.identity();
      bool is_plain = kPass != Pass::Replay || !FastPath<Op>::kHasPlainCase || kept->is_plain;
      if (!starts_tile) {
        running = kContinues ? op_.combine(prefix, kept->running) : kept->running;
        is_plain = !FastPath<Op>::kHasPlainCase || kept->is_plain;
      }
      int left = piece.count;
      if (__builtin_expect(is_plain, true)) {
        Place place = first;
        if (kPass == Pass::Record) place.position += load<Position>(block_.leads + lane);
        if (is_of_tiles(kPass))
          place.states = static_cast<Plain*>(block_.states) + lane / kLanes * kTile;
        Plain plain = FastPath<Op>::compress(running);
        const int fresh = starts_tile && exclusive_ ? left : 0;
        if (has_squares_) run_plain<kLanes>(place, left, fresh, prefix, plain);
        run_plain<1>(place, left, fresh, prefix, plain);
        if (FastPath<Op>::kIdentityIsPlain || left != piece.count)
          running = FastPath<Op>::expand(plain);
      }
      if constexpr (FastPath<Op>::kHasPlainCase) {
        if (__builtin_expect(left > 0, false)) {
          // Copies, so that the states never have to live in memory.
          State copies[] = {prefix, running};
          Walk<Op, Pass::Write>::run_general(op_, block_, lanes_, lane, end - left, end,
                                             kWrites ? &copies[0] : nullptr, copies[1]);
          prefix = copies[0];
          running = copies[1];
        }
      }
      if (kWhole || kPass == Pass::Replay) continue;
      if (ends_tile) {
        kept->prefix = kContinues ? running : op_.normalize(op_.combine(prefix, running));
      } else {
        if (kContinues) kept->prefix = op_.identity();
        kept->running = running;
        if (FastPath<Op>::kHasPlainCase) kept->is_plain = left == 0;
      }
    }
  }

 private:
  template <typename, Pass, typename>
  friend class Walk;

  struct Place {
    char *input[Op::kInputs], *output, *positions;
    Position position;
    Plain* states;
  };

  TORCH_EXT_INLINE Place place_of(int64_t lane, int64_t step) const {
    Place place{{}, output_.at(lane, step), positions_.at(lane, step), Position{}, nullptr};
    repeat<Op::kInputs>([&](int k)
                            TORCH_EXT_INLINE_LAMBDA { place.input[k] = input_[k].at(lane, step); });
    return place;
  }

  TORCH_EXT_INLINE void to_next_vector(Place& place) const {
    repeat<Op::kInputs>([&](int k)
                            TORCH_EXT_INLINE_LAMBDA { input_[k].to_next_vector(place.input[k]); });
    output_.to_next_vector(place.output);
    positions_.to_next_vector(place.positions);
  }

  template <int kSteps>
  TORCH_EXT_INLINE void read(Place& place, Inputs (&inputs)[kSteps]) const {
    repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
      const auto values = Tuning<Op>::reads(op_, k)
                              ? input_[k].template read<kSteps>(place.input[k])
                              : Steps<Value, kSteps>{};
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { inputs[i][k] = values.step[i]; });
    });
  }

  template <int kSteps>
  TORCH_EXT_INLINE bool shortcut_holds(const Inputs (&inputs)[kSteps],
                                       const Plain (&states)[kSteps + 1], int left) const {
    auto holds = Doubles{} == Doubles{};
    if constexpr (FastPath<Op>::kHasPlainCase) {
      // Every fourth state is enough, so the last three of a segment need no check.
      const bool is_near_end =
          kWhole && Op::kInputs == 1 && kSteps == 1 && __builtin_expect(left < 4, true);
      if (is_near_end && FastPath<Op>::kFloatsArePlain && !has_wide_input_) return true;
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        if (is_near_end || (i % 4 != 3 && i != kSteps - 1)) return;
        holds &= FastPath<Op>::stays_plain(FastPath<Op>::expand(states[i + 1]));
      });
      if (!FastPath<Op>::kFloatsArePlain || has_wide_input_) {
        repeat<kSteps>([&](int i)
                           TORCH_EXT_INLINE_LAMBDA { holds &= FastPath<Op>::is_plain(inputs[i]); });
      }
    }
    return all_lanes(holds);
  }

  // Takes kSteps at a time, while that many are left and the shortcut holds. With `fresh` left, an
  // output is the prefix alone.
  template <int kSteps>
  TORCH_EXT_INLINE void run_plain(Place& place, int& left, int fresh, const State prefix,
                                  Plain& running) const {
    for (; left >= kSteps; left -= kSteps) {
      Inputs inputs[kSteps];
      Place next = place;
      read(next, inputs);
      Plain states[kSteps + 1] = {running};
      repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        if (kPass == Pass::Replay) return void(states[i + 1] = *next.states++);
        const State state = op_.combine(FastPath<Op>::expand(states[i]),
                                        FastPath<Op>::lift(op_, inputs[i], next.position));
        next.position += direction_;
        states[i + 1] =
            FastPath<Op>::compress(FastPath<Op>::kHasPlainCase ? state : op_.normalize(state));
        if (kPass == Pass::Record) *next.states++ = states[i + 1];
      });
      if (kPass != Pass::Replay && __builtin_expect(!shortcut_holds(inputs, states, left), false))
        return;
      running = states[kSteps];
      if constexpr (kWrites) {
        if (__builtin_expect(!exclusive_, true)) {
          repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA { states[i] = states[i + 1]; });
        }
        Steps<Value, kSteps> values;
        Steps<Position, kSteps> positions;
        const auto project = [&](const State prefix, bool settles) TORCH_EXT_INLINE_LAMBDA {
          repeat<kSteps>([&](int i) TORCH_EXT_INLINE_LAMBDA {
            State state = FastPath<Op>::expand(states[i]);
            if (settles) state = op_.normalize(state);
            if (!kContinues) state = op_.combine(prefix, state);
            if (!FastPath<Op>::kIdentityIsPlain && i == 0 && left == fresh) state = prefix;
            values.step[i] = op_.project(state, inputs[i]);
            if constexpr (Op::kWritesPositions) positions.step[i] = state.position;
          });
        };
        if constexpr (!FastPath<Op>::kHasPlainPrefix) {
          project(prefix, false);
        } else if (__builtin_expect(all_lanes(FastPath<Op>::is_plain_prefix(prefix)), true)) {
          project(FastPath<Op>::expand(FastPath<Op>::compress(prefix)), false);
        } else {
          project(prefix, true);
        }
        output_.write(next.output, values);
        if constexpr (Op::kWritesPositions) positions_.write(next.positions, positions);
      }
      place = next;
    }
  }

  // Rare, so one copy serves every format and both passes.
  __attribute__((noinline)) static void run_general(const Op op, const Block& block, int lanes,
                                                    int64_t lane, int64_t step, int64_t end,
                                                    const State* prefix, State& running) {
    static_assert(!Op::kWritesPositions);
    const Walk walk(op, block, lanes);
    Place place = walk.place_of(lane, step);
    State state = running;
    for (; step < end; ++step) {
      Inputs inputs[1];
      walk.read(place, inputs);
      const State before = state;
      state = op.normalize(op.combine(state, op.lift(inputs[0], Position{})));
      if (prefix == nullptr) continue;
      const State shown = op.combine(*prefix, walk.exclusive_ ? before : state);
      walk.output_.write(place.output, Steps<Value, 1>{op.project(shown, inputs[0])});
    }
    running = state;
  }

  // Copies, which no store can alias.
  const Op op_;
  const Block& block_;
  int lanes_;
  bool exclusive_, has_squares_, has_wide_input_ = false;
  Position direction_;
  Access<Value, Format> input_[Op::kInputs], output_;
  Access<Position, Format> positions_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
