// Scans each line in one pass, with consecutive steps in the lanes of a vector. That is not the
// order of block.h, so it serves only operators for which grouping makes no difference.
#pragma once

#include "cpu/kernels/scan/fast_paths/sums.h"
#include "cpu/kernels/scan/loops/words.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename Op, bool kWrites>
class ExactWalk {
  using State = typename Op::State;
  using Value = typename Op::Value;
  using Position = typename Op::Position;
  static_assert(Op::kIsExact && Op::kInputs == 1 && kStride % kLanes == 0);

 public:
  static void run(const Op& op, const Block& block) {
    if (block.output.narrow) return run_as<Known::Yes, Known::Yes>(op, block);
    if constexpr (Op::kIsInteger) {
      if (block.input[0].narrow) return run_as<Known::Yes, Known::No>(op, block);
    }
    run_as<Known::No, Known::No>(op, block);
  }

 private:
  // Tuning::absorbs is not tried on this many vectors at the start of a segment, where its branch
  // would often be mispredicted.
  static constexpr int64_t kUnsettled = 16 / kLanes;

  // Sklansky's network: the upper half of each group takes the last of its lower half.
  template <int kHalf>
  struct FromLowerHalf {
    static constexpr int source(int lane) {
      return lane & kHalf ? kLanes + (lane & -kHalf) - 1 : lane;
    }
  };
  struct ShiftedUp {
    static constexpr int source(int lane) { return kLanes + lane - 1; }
  };
  struct Last {
    static constexpr int source(int) { return kLanes - 1; }
  };

  template <Known kNarrowInput, Known kNarrowOutput>
  static void run_as(const Op op, const Block& block) {
    const bool exclusive = !Op::kWritesPositions && block.exclusive;
    for (int64_t line = 0; line < block.width; ++line) {
      State& kept = static_cast<State*>(block.progress)[line];
      for (int64_t p = 0; p < block.piece_count; ++p) {
        const Piece piece = block.pieces[p];
        State prefix = piece.starts_segment ? op.identity() : kept;
        const int64_t full = piece.count / kLanes;
        const auto take_full = [&](auto with, State& state, auto reverse,
                                   auto exclusive) TORCH_EXT_INLINE_LAMBDA {
          return take<FullFormat<kNarrowInput>, FullFormat<kNarrowOutput>>(
              with, block, line, piece.begin, full, piece.starts_segment ? kUnsettled : 0, kLanes,
              reverse, exclusive, state);
        };
        // A forward, inclusive scan gets a loop without branches, and tries any ExactShortcut.
        using Cheaper = typename ExactShortcut<Op>::Cheaper;
        bool is_done = !block.reverse && !exclusive && !block.in_place;
        if constexpr (std::is_same_v<Cheaper, Op>) {
          is_done = !block.reverse && !exclusive;
          if (is_done) take_full(op, prefix, false, false);
        } else if (is_done) {
          State after = prefix;
          const Value bits = take_full(Cheaper{}, after, false, false);
          is_done = ExactShortcut<Op>::held(op, prefix, after, bits);
          if (is_done) prefix = after;
        }
        if (!is_done) take_full(op, prefix, block.reverse, exclusive);
        kept = prefix;
        // Only the end of a segment leaves a partial vector, so the state after it is not kept.
        if (const int rest = piece.count % kLanes; kWrites && rest != 0) {
          take<Format<Known::No, kNarrowInput>, Format<Known::No, kNarrowOutput>>(
              op, block, line, piece.begin + full * kLanes, 1, 1, rest, false, exclusive, prefix);
        }
      }
    }
  }

  // Scans `vectors` vectors of steps, and advances `prefix`, which is the same in every lane, past
  // them. Returns the OR of the inputs' bits.
  template <typename In, typename Out, typename AnyOp>
  static TORCH_EXT_INLINE Value take(const AnyOp& op, const Block& block, int64_t line,
                                     int64_t step, int64_t vectors, int64_t unsettled, int lanes,
                                     bool mirrored, bool exclusive, State& prefix) {
    const auto as_vectors = [&](const Stream& stream) TORCH_EXT_INLINE_LAMBDA {
      const int64_t lowest = step + (mirrored ? kLanes - 1 : 0);
      return Stream{stream.data + line * stream.lane_bytes + lowest * stream.step_bytes,
                    stream.step_bytes, kLanes * stream.step_bytes};
    };
    const auto in_order = [mirrored](auto v) TORCH_EXT_INLINE_LAMBDA {
      return mirrored ? shuffle<Mirrored<kLanes>>(v, v) : v;
    };
    const Access<Value, In> input(as_vectors(block.input[0]), lanes);
    const Access<Value, Out> output(as_vectors(block.output), lanes);
    const Access<Position, Wide<Out>> positions(as_vectors(block.positions), lanes);
    char *from = input.at(0, 0), *to = output.at(0, 0), *positions_to = positions.at(0, 0);
    const int64_t direction = block.reverse ? -1 : 1;
    const Position steps = make_vector<Position>([](int i) { return i; }) + step;
    Position position = block.origin + (block.reverse ? -steps : steps);

    Position bits{};

    if constexpr (!kWrites && Tuning<Op>::kCommutes) {
      State totals = op.identity();
      _Pragma("GCC unroll 2") for (; vectors > 0; --vectors) {
        const Value inputs[] = {input.template read<1>(from).step[0]};
        bits |= bit_cast<Position>(inputs[0]);
        totals = op.combine(totals, op.lift(inputs, position));
      }
      prefix = op.combine(prefix, last_of(scan_lanes(op, totals)));
    }
    const int64_t settled = vectors - unsettled;
    _Pragma("GCC unroll 2") for (; vectors > 0; --vectors, position += direction * kLanes) {
      const Value inputs[] = {in_order(input.template read<1>(from).step[0])};
      bits |= bit_cast<Position>(inputs[0]);
      State state = op.lift(inputs, position);
      if (__builtin_expect(vectors <= settled && Tuning<Op>::absorbs(prefix, state), true)) {
        state = prefix;
      } else {
        const State own = scan_lanes(op, state);
        state = op.combine(prefix, own);
        // A second combine shortens the dependency chain from one vector to the next. That pays for
        // the cheap operators that commute.
        const State total =
            Tuning<Op>::kCommutes ? op.combine(prefix, last_of(own)) : last_of(state);
        if (exclusive) state = shuffled<ShiftedUp>(prefix, state);
        prefix = total;
      }
      if constexpr (kWrites) {
        output.template write<1>(to, {in_order(op.project(state, inputs))});
        if constexpr (Op::kWritesPositions) {
          positions.template write<1>(positions_to, {in_order(state.position)});
        }
      }
    }
    return bit_cast<Value>(bits);
  }

  static TORCH_EXT_INLINE State last_of(State state) { return shuffled<Last>(state, state); }

  template <int kHalf = 1, typename AnyOp>
  static TORCH_EXT_INLINE State scan_lanes(const AnyOp& op, State state) {
    if constexpr (kHalf == kLanes) {
      return state;
    } else {
      const State earlier = shuffled<FromLowerHalf<kHalf>>(op.identity(), state);
      return scan_lanes<2 * kHalf>(op, op.combine(earlier, state));
    }
  }
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
