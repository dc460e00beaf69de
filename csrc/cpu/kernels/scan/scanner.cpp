// The loops over a block, compiled once for each operator.

#include <algorithm>
#include <cstring>

#include "cpu/kernels/scan/network.h"
#include "math/scan/table.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

template <typename Op>
class Scanner final : public BlockScanner {
  using State = typename Op::State;
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;
  using Position = typename Op::Position;
  using Values = Access<Value>;
  static constexpr int kFields = Fields<State>::kCount;

 public:
  Scanner(const Op& op, bool wide) : op_(op) {
    element = !Values::kFloating ? DType::Int64
              : Values::kComplex ? (wide ? DType::Complex128 : DType::Complex64)
                                 : (wide ? DType::Float64 : DType::Float32);
    lanes = kLanes;
    state_bytes = sizeof(State);
  }

  void scan_tiles(const Block& block) const override {
    if (block.along) {
      with_format<true>(
          block, [&](Format format) TORCH_EXT_INLINE_LAMBDA { scan_along(op_, block, format); });
    } else {
      with_format<false>(
          block, [&](Format format) TORCH_EXT_INLINE_LAMBDA { scan_across(op_, block, format); });
    }
  }

  void advance(const Block& block, void* prefix) const override {
    auto* totals = static_cast<const State*>(block.totals);
    for (const Piece* piece = block.pieces; piece != block.pieces_end; ++piece) {
      if (!piece->feeds_prefix && piece + 1 != block.pieces_end) continue;
      enter(block, piece, static_cast<State*>(prefix));
      leave(block, piece, static_cast<State*>(prefix), totals);
    }
  }

  void finish(const Block& block, void* prefix) const override {
    if (block.along) {
      with_format<true>(block, [&](Format format) TORCH_EXT_INLINE_LAMBDA {
        finish_along(op_, block, format, static_cast<State*>(prefix));
      });
    } else {
      with_format<false>(block, [&](Format format) TORCH_EXT_INLINE_LAMBDA {
        finish_across(op_, block, format, static_cast<State*>(prefix));
      });
    }
  }

 private:
  // A branch on the format shows only in the cheapest operators, which get a loop for each.
  template <bool kAlong, typename Loop>
  static TORCH_EXT_INLINE void with_format(const Block& block, Loop loop) {
    const bool narrow = block.element == DType::Float32 || block.element == DType::Complex64;
    const bool backward = kAlong && block.reverse;
    if constexpr (kFields <= 2 && Op::kInputs == 1 && !Values::kComplex) {
      if (Values::kFloating && narrow) return backward ? loop({true, true}) : loop({true, false});
      return backward ? loop({false, true}) : loop({false, false});
    } else {
      loop({narrow, backward});
    }
  }

  static TORCH_EXT_INLINE int vectors_of(const Block& block) {
    return block.along ? 1 : (block.width + kLanes - 1) / kLanes;
  }

  // Across, `row` is the position and `index` the line. Along, `index` is the position.
  static TORCH_EXT_INLINE void read(const Block& block, int64_t row, int64_t index,
                                    int64_t available, Format format, Inputs& inputs) {
    repeat<Op::kInputs>([&](int k) TORCH_EXT_INLINE_LAMBDA {
      const Stream& input = block.input[k];
      inputs[k] = Values::read(input.data + row * input.row_bytes, index, available, format);
    });
  }

  static TORCH_EXT_INLINE void write(const Op& op, const Block& block, int64_t row, int64_t index,
                                     int64_t available, Format format, State state) {
    Inputs inputs;
    read(block, row, index, available, format, inputs);
    Values::write(block.output.data + row * block.output.row_bytes, index, available, format,
                  op.project(state, inputs));
    if constexpr (Op::kWritesPositions) {
      Access<Position>::write(block.positions.data + row * block.positions.row_bytes, index,
                              available, format, state.position);
    }
  }

  void enter(const Block& block, const Piece* piece, State* prefix) const {
    if (!piece->starts_segment) return;
    for (int v = 0; v < vectors_of(block); ++v) prefix[v] = op_.identity();
    if constexpr (Op::kTakesInitial) {
      if (block.initials.data == nullptr) return;
      const char* row = block.initials.data + (piece - block.pieces) * block.initials.row_bytes;
      const Format format{size_of(block.element) < Values::bytes({false, false}), false};
      for (int v = 0; v < vectors_of(block); ++v) {
        prefix[v] = op_.start(Values::read(row, v * kLanes, block.width - v * kLanes, format));
      }
      if (block.along) *prefix = shuffle_states<Broadcast<0>>(*prefix, *prefix);
    }
  }

  void leave(const Block& block, const Piece* piece, State* prefix, const State*& totals) const {
    if (!piece->feeds_prefix) return;
    for (int v = 0; v < vectors_of(block); ++v) {
      prefix[v] = op_.settle(op_.combine(prefix[v], op_.settle(*totals++)));
    }
  }

  // Along, a piece may start at any lane, so each field of the states is an array of its own.
  // Loops run past the end of a piece: what they write there, the next piece writes again.
  struct Planes {
    double* data;
    int64_t pitch;

    explicit Planes(const Block& block)
        : data(static_cast<double*>(block.states)), pitch((block.count + 3 * kGroup) & -kGroup) {}

    TORCH_EXT_INLINE void set(int64_t index, State state) const {
      const auto fields = bit_cast<Fields<State>>(state);
      repeat<kFields>(
          [&](int f) TORCH_EXT_INLINE_LAMBDA { store(data + f * pitch + index, fields.field[f]); });
    }
    TORCH_EXT_INLINE State get(int64_t index) const {
      Fields<State> fields;
      repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
        fields.field[f] = load<Doubles>(data + f * pitch + index);
      });
      return bit_cast<State>(fields);
    }
  };

  // These loops take copies, which their stores cannot alias.
  static TORCH_EXT_INLINE void scan_along(const Op op, const Block block, Format format) {
    const Planes states(block);
    auto* totals = static_cast<State*>(block.totals);
    const int64_t direction = format.backward ? -1 : 1;
    for (const Piece* piece = block.pieces; piece != block.pieces_end; ++piece) {
      State carry = op.identity();
      if (block.exclusive) states.set(piece->begin, carry);
      Position position = piece->position + direction * lane_numbers<Position>();
      const int64_t end = piece->begin + piece->count;
      for (int64_t at = piece->begin; at < end; at += kGroup) {
        __builtin_prefetch(block.output.data + direction * at * Values::bytes(format), 1);
        const bool whole = at + kGroup <= block.count;
        carry = op.settle(scan_group<true>(
            op, carry,
            [&](int i, Inputs& inputs) TORCH_EXT_INLINE_LAMBDA {
              const int64_t index = at + i * kLanes;
              read(block, 0, index, whole ? kLanes : block.count - index, format, inputs);
            },
            [&](int i) TORCH_EXT_INLINE_LAMBDA { return position + direction * i * kLanes; },
            [&](int i, State state)
                TORCH_EXT_INLINE_LAMBDA { states.set(at + i * kLanes + block.exclusive, state); }));
        position += direction * kGroup;
      }
      if (piece->feeds_prefix) *totals++ = carry;
    }
  }

  TORCH_EXT_INLINE void finish_along(const Op op, const Block block, Format format,
                                     State* prefix) const {
    const Planes states(block);
    auto* totals = static_cast<const State*>(block.totals);
    const int64_t step = format.backward ? -Values::bytes(format) : Values::bytes(format);
    for (const Piece* piece = block.pieces; piece != block.pieces_end; ++piece) {
      enter(block, piece, prefix);
      const State before = *prefix;
      int64_t at = piece->begin;
      // Short segments all have the same prefix, and share one loop.
      if (piece->starts_segment && block.initials.data == nullptr) {
        while (piece + 1 != block.pieces_end && piece[1].starts_segment) ++piece;
      }
      const int64_t end = piece->begin + piece->count;
      const auto emit = [&](int64_t available) TORCH_EXT_INLINE_LAMBDA {
        write(op, block, 0, at, available, format, op.combine(before, states.get(at)));
      };
      for (const int64_t stop = std::min<int64_t>(end, block.count - kLanes + 1); at < stop;
           at += kLanes) {
        __builtin_prefetch(block.input[0].data + (block.count + at) * step);
        emit(kLanes);
      }
      if (at < end) emit(block.count - at);
      leave(block, piece, prefix, totals);
    }
  }

  static TORCH_EXT_INLINE void scan_across(const Op op, const Block block, Format format) {
    const int64_t vectors = vectors_of(block);
    auto* states = static_cast<State*>(block.states);
    auto* totals = static_cast<State*>(block.totals);
    auto* carry = static_cast<State*>(block.carry);
    const int64_t direction = block.reverse ? -1 : 1;
    for (const Piece* piece = block.pieces; piece != block.pieces_end; ++piece) {
      const int64_t begin = piece->begin, end = begin + piece->count;
      const int64_t origin = piece->position - direction * begin;
      if (piece->starts_tile) std::fill_n(carry, vectors, op.identity());
      if (block.exclusive) std::copy_n(carry, vectors, states + begin * vectors);
      for (int64_t at = begin; at < end; at += kGroup) {
        int64_t rows[kGroup];  // A short group repeats its last row.
        repeat<kGroup>([&](int i) TORCH_EXT_INLINE_LAMBDA { rows[i] = std::min(at + i, end - 1); });
        State* results = states + (at + block.exclusive) * vectors;
        for (int64_t v = 0; v < vectors; ++v) {
          carry[v] = scan_group<false>(
              op, op.settle(carry[v]),
              [&](int i, Inputs& inputs) TORCH_EXT_INLINE_LAMBDA {
                read(block, rows[i], v * kLanes, block.width - v * kLanes, format, inputs);
              },
              [&](int i) TORCH_EXT_INLINE_LAMBDA {
                return splat<Position>(origin + direction * (at + i));
              },
              [&](int i, State state)
                  TORCH_EXT_INLINE_LAMBDA { results[i * vectors + v] = state; });
        }
      }
      if (piece->feeds_prefix) totals = std::copy_n(carry, vectors, totals);
    }
  }

  TORCH_EXT_INLINE void finish_across(const Op op, const Block block, Format format,
                                      State* prefix) const {
    const int64_t vectors = vectors_of(block), whole = block.width / kLanes;
    auto* totals = static_cast<const State*>(block.totals);
    for (const Piece* piece = block.pieces; piece != block.pieces_end; ++piece) {
      enter(block, piece, prefix);
      for (int64_t row = piece->begin, end = row + piece->count; row < end; ++row) {
        const State* states = static_cast<const State*>(block.states) + row * vectors;
        const char* next = block.input[0].data + (row + block.count) * block.input[0].row_bytes;
        const auto emit = [&](int64_t v, int64_t available) TORCH_EXT_INLINE_LAMBDA {
          write(op, block, row, v * kLanes, available, format, op.combine(prefix[v], states[v]));
        };
        for (int64_t v = 0; v < whole; ++v) {
          __builtin_prefetch(next + v * kLanes * Values::bytes(format), 0, 2);
          emit(v, kLanes);
        }
        if (whole < vectors) emit(whole, block.width - whole * kLanes);
      }
      leave(block, piece, prefix, totals);
    }
  }

  Op op_;
};

}  // namespace

void with_scanner(const ScanPlan& plan, void (*run)(const ScanPlan&, const BlockScanner&)) {
  // A double gate keeps its precision even where the result is narrower.
  const auto is_double = [](DType dtype) {
    return dtype == DType::Float64 || dtype == DType::Complex128;
  };
  const bool wide =
      is_double(plan.function.dtype) || is_double(plan.operand[ScanPlan::kInput + 1].dtype);
  with_scan_operator<Doubles>(plan.function,
                              [&](auto op) { run(plan, Scanner<decltype(op)>(op, wide)); });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
