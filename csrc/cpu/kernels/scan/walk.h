// Takes one vector of lanes through the steps of a piece.
#pragma once

#include "cpu/kernels/scan/squares.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

template <typename State>
struct Progress {
  State prefix;   // The fold of the finished tiles.
  State running;  // The fold of this tile so far.
  bool is_plain;  // Whether the operator's shortcut has held for this tile so far.
};

template <typename Op, bool kWrites>
class Walk {
  using State = typename Op::State;
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;
  using Position = typename Op::Position;

 public:
  // `block` is a copy of `original` that the caller keeps in registers.
  TORCH_EXT_INLINE Walk(const Op& op, const Block& block, const Block& original, Format format,
                        int64_t lane)
      : op_(op), block_(block), original_(original), format_(format), lane_(lane) {}

  TORCH_EXT_INLINE void run(const Piece& piece, Progress<State>& progress) const {
    const int64_t last = piece.begin + piece.count;
    for (int64_t step = piece.begin, phase = piece.phase;; phase = 0) {
      const int64_t tile_end = step + kTile - phase, end = std::min(last, tile_end);
      if (phase == 0) {
        progress.running = op_.identity();
        progress.is_plain = true;
      }
      if (!Op::kHasPlainCase || progress.is_plain)
        step = run_plain(step, end, phase == 0, progress);
      if constexpr (Op::kHasPlainCase) {
        if (__builtin_expect(step < end, false)) {
          progress.is_plain = false;
          // Copies, so that the progress itself never has to live in memory.
          const State prefix = progress.prefix;
          State running = progress.running;
          Walk<Op, true>::run_general(op_, original_, format_, lane_, step, end,
                                      kWrites ? &prefix : nullptr, running);
          progress.running = running;
        }
      }
      if (end < tile_end || (end == last && piece.ends_segment)) return;
      progress.prefix = op_.settle(op_.combine(progress.prefix, progress.running));
      if (end == last) return;
      step = end;
    }
  }

 private:
  friend class Walk<Op, !kWrites>;

  struct InputSquares {
    TORCH_EXT_INLINE InputSquares(const Block& block, const Window& window) {
      repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
        const bool absent = k == 2 && block.input[k].data == nullptr;
        square[k] = absent ? Square<Value>{} : window.read<Value>(block.input[k]);
      });
    }
    TORCH_EXT_INLINE const Inputs& at(int i) {
      repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA { inputs[k] = square[k].row[i]; });
      return inputs;
    }
    Square<Value> square[Op::kInputs];
    Inputs inputs;
  };

  TORCH_EXT_INLINE Window window_at(int64_t step, int64_t end) const {
    return {lane_, step, block_.width - lane_, end - step, format_};
  }

  TORCH_EXT_INLINE Position position_at(int64_t step) const {
    Position lead = splat<Position>(step);
    if (block_.leads != nullptr) lead += load<Position>(block_.leads + lane_);
    return format_.reverse ? block_.origin - lead : block_.origin + lead;
  }

  // Returns where it stopped: at the end, or before the square in which the shortcut failed.
  TORCH_EXT_INLINE int64_t run_plain(const int64_t begin, int64_t end, bool starts_tile,
                                     Progress<State>& progress) const {
    using Plain = decltype(Op::compress(State{}));
    Plain running = op_.compress(progress.running);
    const State prefix = progress.prefix;
    int64_t step = begin;
    do {
      const Window window = window_at(step, end);
      InputSquares inputs(block_, window);
      const Position position = position_at(step);
      auto holds = Doubles{} == Doubles{};
      Plain states[kLanes + 1] = {running};
      repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
        const State term =
            op_.template lift<true>(inputs.at(i), position + (format_.reverse ? -i : i));
        const State state = op_.combine(op_.expand(states[i]), term);
        states[i + 1] = op_.compress(Op::kHasPlainCase ? state : op_.settle(state));
        if (i % 4 == 3 || i == kLanes - 1) holds &= op_.stays_plain(state);
      });
      if constexpr (Op::kHasPlainCase) {
        if (!(Op::kFloatsArePlain && format_.narrow)) {
          repeat<kLanes>([&](int i)
                             TORCH_EXT_INLINE_LAMBDA { holds &= op_.is_plain(inputs.at(i)); });
        }
        if (__builtin_expect(!all_lanes(holds), false)) break;
      }
      running = states[kLanes];
      if constexpr (kWrites) {
        if (!block_.exclusive) {
          repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA { states[i] = states[i + 1]; });
        }
        Square<Value> values;
        Square<Position> positions;
        repeat<kLanes>([&](int i) TORCH_EXT_INLINE_LAMBDA {
          State state = op_.combine(prefix, op_.expand(states[i]));
          if (!Op::kIdentityIsPlain && i == 0 && block_.exclusive && starts_tile && step == begin) {
            state = prefix;
          }
          values.row[i] = op_.project(state, inputs.at(i));
          if constexpr (Op::kWritesPositions) positions.row[i] = state.position;
        });
        window.write(block_.output, values);
        if constexpr (Op::kWritesPositions) window.write(block_.positions, positions);
      }
    } while ((step += kLanes) < end);
    if (step != begin) progress.running = op_.expand(running);
    return step;
  }

  // Rare, so one rolled-up copy serves every format and both passes.
  __attribute__((noinline)) static void run_general(const Op op, const Block& block, Format format,
                                                    int64_t lane, int64_t step, int64_t end,
                                                    const State* prefix, State& running) {
    static_assert(!Op::kWritesPositions);
    State state = running;
    for (; step < end; step += kLanes) {
      const Window window{lane, step, block.width - lane, end - step, format};
      InputSquares inputs(block, window);
      Square<Value> values;
      _Pragma("GCC unroll 1") for (int i = 0; i < kLanes; ++i) {
        const State before = state;
        state = op.settle(op.combine(state, op.template lift<false>(inputs.at(i), Position{})));
        if (prefix == nullptr) continue;
        values.row[i] =
            op.project(op.combine(*prefix, block.exclusive ? before : state), inputs.at(i));
      }
      if (prefix != nullptr) window.write(block.output, values);
    }
    running = state;
  }

  const Op& op_;
  const Block &block_, &original_;
  Format format_;
  int64_t lane_;
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
