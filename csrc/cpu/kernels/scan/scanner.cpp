// The loops over a block, compiled once for each operator.

#include "cpu/kernels/scan/walk.h"
#include "math/scan/table.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// A state, seen as 64-bit words: by field, then by lane.
template <typename State>
struct Words {
  static constexpr int kFields = sizeof(State) / sizeof(Doubles);
  Doubles field[kFields];

  // One lane of a state in memory, in every lane.
  static TORCH_EXT_INLINE State get_lane(const State& state, int lane) {
    Words words;
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      const auto word = load<int64_t>(reinterpret_cast<const int64_t*>(&state) + f * kLanes + lane);
      words.field[f] = bit_cast<Doubles>(splat<Vector<int64_t>>(word));
    });
    return bit_cast<State>(words);
  }

  static TORCH_EXT_INLINE void set_lane(State& state, int lane, State from) {
    const auto words = bit_cast<Words>(from);
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      store<double>(reinterpret_cast<double*>(&state) + f * kLanes + lane, words.field[f][0]);
    });
  }

  // Without a branch, which segments of random lengths would mispredict.
  static TORCH_EXT_INLINE State choose(bool first, State a, State b) {
    const auto mask = splat<Vector<int64_t>>(-int64_t{first});
    auto x = bit_cast<Words>(a), y = bit_cast<Words>(b);
    repeat<kFields>([&](int f) TORCH_EXT_INLINE_LAMBDA {
      x.field[f] = bit_cast<Doubles>((bit_cast<Vector<int64_t>>(x.field[f]) & mask) |
                                     (bit_cast<Vector<int64_t>>(y.field[f]) & ~mask));
    });
    return bit_cast<State>(x);
  }
};

template <typename Op>
class Scanner final : public BlockScanner {
  using State = typename Op::State;
  using Values = Elements<typename Op::Value>;
  static constexpr int kPlainFields = sizeof(Op::compress(State{})) / sizeof(Doubles);

 public:
  Scanner(const Op& op, bool wide) : op_(op), narrow_(Values::kFloating && !wide) {
    element = !Values::kFloating ? DType::Int64
              : Values::kComplex ? (wide ? DType::Complex128 : DType::Complex64)
                                 : (wide ? DType::Float64 : DType::Float32);
    lanes = kLanes;
    state_bytes = sizeof(State);
    progress_bytes = sizeof(Progress<State>);
    cost = Words<State>::kFields * Op::kInputs * (Op::kIdentityIsPlain ? 1 : 4);
  }

  void write_outputs(const Block& block) const override { sweep<true>(block); }
  void skip_outputs(const Block& block) const override { sweep<false>(block); }

  // Every lane does the same work, so that the bits are those that lines get.
  void fold_tiles(const Block& block, const Piece* tiles, void* shared) const override {
    using W = Words<State>;
    auto* progress = static_cast<Progress<State>*>(block.progress);
    const bool has_initials = Op::kTakesInitial && block.initials.data != nullptr;
    const bool is_segmented = tiles[0].segment != tiles[block.width - 1].segment;
    State prefix = *static_cast<State*>(shared);
    for (int64_t v = 0, width = block.width; v * kLanes < width; ++v) {
      repeat<kLanes>([&](int lane) TORCH_EXT_INLINE_LAMBDA {
        const int64_t tile = v * kLanes + lane;
        if (tile >= width) return W::set_lane(progress[v].prefix, lane, op_.identity());
        if (is_segmented && !has_initials) {
          prefix = W::choose(tiles[tile].starts_segment, op_.identity(), prefix);
        } else if (__builtin_expect(tiles[tile].starts_segment, false)) {
          prefix = W::get_lane(start(block, tile, 0), 0);
        }
        W::set_lane(progress[v].prefix, lane, prefix);
        prefix = op_.settle(op_.combine(prefix, W::get_lane(progress[v].running, lane)));
      });
    }
    *static_cast<State*>(shared) = prefix;
  }

 private:
  // A branch on the format shows only in the cheapest operators, which get a loop for each.
  template <bool kWrites>
  void sweep(const Block& block) const {
    if constexpr (kPlainFields <= 2 && Op::kInputs == 1 && Op::kIdentityIsPlain &&
                  (!Values::kComplex || !Op::kFloatsArePlain)) {
      const auto with_direction = [&](auto narrow) {
        if (!block.along)
          return sweep<kWrites>(op_, block, std::false_type{}, narrow, block.reverse);
        if (block.reverse)
          return sweep<kWrites>(op_, block, std::true_type{}, narrow, std::true_type{});
        return sweep<kWrites>(op_, block, std::true_type{}, narrow, std::false_type{});
      };
      if constexpr (Values::kFloating) {
        if (narrow_) return with_direction(std::true_type{});
      }
      with_direction(std::false_type{});
    } else {
      sweep<kWrites>(op_, block, block.along, narrow_, block.reverse);
    }
  }

  template <bool kWrites, typename Along, typename Narrow, typename Reverse>
  __attribute__((noinline)) void sweep(const Op op, const Block& original, Along along,
                                       Narrow narrow, Reverse reverse) const {
    const Block block = original;  // Stores cannot alias a copy.
    for (int64_t p = 0; p < block.piece_count; ++p) {
      const Piece piece = block.pieces[p];
      auto* kept = static_cast<Progress<State>*>(block.progress);
      for (int64_t lane = 0; lane < block.width; lane += kLanes, ++kept) {
        Progress<State> progress{op.identity(), op.identity(), true};
        progress.prefix = piece.starts_segment ? start(block, p, lane) : kept->prefix;
        if (piece.phase != 0) {
          progress.running = kept->running;
          progress.is_plain = kept->is_plain;
        }
        Walk<Op, kWrites>(op, block, original, {along, narrow, reverse}, lane).run(piece, progress);
        if (kWrites && piece.ends_segment) continue;
        kept->prefix = progress.prefix;
        kept->running = progress.running;
        kept->is_plain = progress.is_plain;
      }
    }
  }

  TORCH_EXT_INLINE State start(const Block& block, int64_t piece, int64_t lane) const {
    if constexpr (Op::kTakesInitial) {
      if (block.initials.data != nullptr) {
        const char* row = block.initials.data + piece * block.initials.row_bytes;
        const auto values = Values::read(row + lane * Values::bytes(narrow_), WholeRow{}, narrow_);
        return op_.start(block.along ? shuffle<InOrder<typename Op::Value>>(values, values)
                                     : values);
      }
    }
    return op_.identity();
  }

  Op op_;
  bool narrow_;
};

}  // namespace

void with_scanner(const ScanPlan& plan, void (*run)(const ScanPlan&, const BlockScanner&)) {
  // A gate, a weight or an index keeps its precision even where the result is narrower.
  const auto is_double = [](DType dtype) {
    return dtype == DType::Float64 || dtype == DType::Complex128;
  };
  const bool wide = is_double(plan.function.dtype) ||
                    is_double(plan.operand[ScanPlan::kInput + 1].dtype) ||
                    is_double(plan.operand[ScanPlan::kInput + 2].dtype) ||
                    (plan.function.kind == ScanKind::RecordSum && plan.length > 1 << 24);
  with_scan_operator<Doubles>(plan.function,
                              [&](auto op) { run(plan, Scanner<decltype(op)>(op, wide)); });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
