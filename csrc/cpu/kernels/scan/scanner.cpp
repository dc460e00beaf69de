// The loops over a block, compiled once for each operator.

#include "cpu/kernels/scan/exact_walk.h"
#include "cpu/kernels/scan/walk.h"
#include "cpu/kernels/scan/words.h"
#include "math/scan/table.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

// Processors without AVX2 are too rare to be worth the time that further loops take to compile.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kSpecialises = false;
#else
constexpr bool kSpecialises = true;
#endif

// Whether it is usual for all of an operator's values to be floats in memory, or for none to be.
template <typename Op, typename Value = typename Op::Value>
constexpr bool kIsOftenNarrow = Access<Value>::kFloating && !std::is_same_v<Op, DoubleSum<Value>>;
template <typename Op, typename Value = typename Op::Value>
constexpr bool kIsOftenWide = !Access<Value>::kFloating || !std::is_same_v<Op, Sum<Value>>;

template <typename Op>
class Scanner final : public BlockScanner {
  using State = typename Op::State;
  using Values = Access<typename Op::Value>;
  // Steps in lanes take about twice the combinations that two passes do.
  static constexpr bool kTakesSteps = Op::kIsExact && Op::kCost <= 2;

 public:
  explicit Scanner(const Op& op) : op_(op) {
    element = !Values::kFloating    ? DType::Int64
              : Values::kParts == 2 ? DType::Complex128
                                    : DType::Float64;
    lanes = kLanes;
    state_bytes = sizeof(State);
    progress_bytes = sizeof(Progress<State>);
    takes_steps = kTakesSteps;
    tile_bytes = kTile * sizeof(PlainOf<Op>);
    cost = Op::kCost * Values::kParts;
  }

  void write_outputs(const Block& block) const override { sweep<Pass::Write, Pass::Replay>(block); }
  void skip_outputs(const Block& block) const override { sweep<Pass::Skip, Pass::Record>(block); }

  // Every lane does the same work, so that the bits are those that lines get.
  void fold_tiles(const Block& block, const Piece* tiles, void* shared) const override {
    using W = Words<State>;
    auto* progress = static_cast<Progress<State>*>(block.progress);
    const bool has_initials = Op::kTakesInitial && block.initials.data != nullptr;
    const bool is_segmented = tiles[0].segment != tiles[block.width - 1].segment;
    State prefix = *static_cast<State*>(shared);
    for (int64_t v = 0, width = block.width; v * kLanes < width; ++v) {
      repeat<kLanes>([&](int line) TORCH_EXT_INLINE_LAMBDA {
        const int64_t tile = v * kLanes + line;
        const int lane = Values::lane_of_line(line);
        if (tile >= width) return W::set_lane(progress[v].prefix, lane, op_.identity());
        if (is_segmented && !has_initials) {
          prefix = W::choose(tiles[tile].starts_segment, op_.identity(), prefix);
        } else if (__builtin_expect(tiles[tile].starts_segment, false)) {
          prefix = W::get_lane(start(block, tile, 0, 1), 0);
        }
        W::set_lane(progress[v].prefix, lane, prefix);
        prefix = op_.settle(op_.combine(prefix, W::get_lane(progress[v].running, lane)));
      });
    }
    *static_cast<State*>(shared) = prefix;
  }

 private:
  // Some vectors of a block, with the same number of lanes in use.
  struct Vectors {
    int64_t first_lane, count;
    int lanes;
    Progress<State>* progress;
  };
  static constexpr int kAnyVariant = -1;
  using Loop = void (Scanner::*)(const Block&, const Vectors&) const;

  template <Pass kOfLines, Pass kOfTiles>
  void sweep(const Block& block) const {
    if constexpr (kTakesSteps) {
      if (block.lanes_are == LanesAre::Steps)
        return ExactWalk<Op, kOfLines == Pass::Write>::run(op_, block);
    }
    const auto run = [&](const Vectors& vectors) {
      const Loop loop = block.lanes_are == LanesAre::Tiles
                            ? loop_for<kOfTiles>(block, vectors.lanes)
                            : loop_for<kOfLines>(block, vectors.lanes);
      (this->*loop)(block, vectors);
    };
    auto* progress = static_cast<Progress<State>*>(block.progress);
    const int64_t full = block.width / kLanes;
    int rest = block.width % kLanes;
    if (full > 0) run({0, full, kLanes, progress});
    if (rest == 0) return;
    // A last vector that shares lines with the one before is faster than a partly empty one.
    if (full > 0 && !block.in_place && block.lanes_are == LanesAre::Lines) rest = kLanes;
    run({block.width - rest, 1, rest, progress + full});
  }

  // Branches on the format show only in the cheaper operators, which get a loop for the usual ones.
  template <Pass kPass>
  Loop loop_for(const Block& block, int lanes) const {
    if constexpr (kSpecialises && Op::kCost * Values::kParts <= (kPass == Pass::Skip ? 2 : 4)) {
      const Stream& output = block.output;
      bool is_usual = true, is_uniform = true;
      for (const Stream* other :
           {&block.positions, &block.input[0], &block.input[1], &block.input[2]}) {
        is_usual &= other->data == nullptr || other->across == output.across;
      }
      for (int k = 0; k < kUniformInputs<Op>; ++k)
        is_uniform &= block.input[k].narrow == output.narrow;
      if constexpr (kIsOftenNarrow<Op>) {
        if (is_usual && is_uniform && output.narrow) return loop_for_variant<kPass>(block, lanes);
      }
      if constexpr (Op::kInputs > 1) {
        if (is_usual) return loop_for_layout<kPass, Known::Varies, kAnyVariant>(block, lanes);
      } else if constexpr (kIsOftenWide<Op>) {
        if (is_usual && is_uniform)
          return loop_for_layout<kPass, Known::No, kAnyVariant>(block, lanes);
      }
    }
    constexpr bool kOfTiles = kPass == Pass::Record || kPass == Pass::Replay;
    using General = Format<kOfTiles ? Known::No : Known::Varies, Known::Varies>;
    return &Scanner::loop<kPass, General, kAnyVariant>;
  }

  template <Pass kPass, int kVariant = Op::kVariants - 1>
  Loop loop_for_variant(const Block& block, int lanes) const {
    if constexpr (kVariant > 0) {
      if (op_.variant() < kVariant) return loop_for_variant<kPass, kVariant - 1>(block, lanes);
    }
    return loop_for_layout<kPass, Known::Yes, kVariant>(block, lanes);
  }

  template <Pass kPass, Known kNarrow, int kVariant>
  static Loop loop_for_layout(const Block& block, int lanes) {
    using Apart = Format<Known::No, kNarrow>;
    if constexpr (kPass == Pass::Write || kPass == Pass::Skip) {
      if (block.output.across) {
        if (lanes == kLanes)
          return &Scanner::loop<kPass, Format<Known::Yes, kNarrow, Known::Yes>, kVariant>;
        using Partial =
            std::conditional_t<Op::kInputs == 1, Format<Known::Yes, kNarrow, Known::No>, AnyFormat>;
        return &Scanner::loop<kPass, Partial, kAnyVariant>;
      }
    }
    if constexpr (kPass == Pass::Write) {
      const Piece& first = *block.pieces;
      if (block.piece_count == 1 && first.starts_segment && first.ends_segment &&
          block.initials.data == nullptr) {
        return &Scanner::loop<Pass::WriteWhole, Apart, kVariant>;
      }
    }
    if constexpr (kPass == Pass::Skip) {
      return &Scanner::loop<kPass, AnyFormat, kAnyVariant>;
    } else {
      return &Scanner::loop<kPass, Apart, kVariant>;
    }
  }

  template <Pass kPass, typename Format, int kVariant>
  void loop(const Block& block, const Vectors& vectors) const {
    Op op = op_;
    if constexpr (kVariant != kAnyVariant) op.become(kVariant);
    constexpr bool kIsGeneral = kPass == Pass::Write || kPass == Pass::Skip;
    const auto [first_lane, count, lanes, progress] = vectors;
    const Walk<Op, kPass, Format> walk(op, block, lanes);
    const Piece* pieces = block.pieces;
    const int64_t piece_count = kIsGeneral ? block.piece_count : 1;
    // Processors prefetch only so many lines at once.
    const int64_t group = Format::across == Known::No && piece_count > 2 ? 1 : count;
    for (int64_t layer = 0, shift = 0; layer < block.layers; ++layer, shift += block.layer_steps) {
      for (int64_t first = 0; first < count; first += group) {
        const int64_t lane = first_lane + first * kLanes;
        for (int64_t p = 0; p < piece_count; ++p) {
          for (int64_t v = 0; kIsGeneral && pieces[p].starts_segment && v < group; ++v) {
            progress[first + v].prefix = start(block, p, lane + v * kLanes, lanes);
          }
          walk.run(pieces[p], shift, lane, group, progress + first);
        }
      }
    }
  }

  TORCH_EXT_INLINE State start(const Block& block, int64_t piece, int64_t lane, int lanes) const {
    if constexpr (Op::kTakesInitial) {
      if (block.initials.data != nullptr) {
        const Access<typename Op::Value, Format<Known::Yes, Known::Varies>> initials(block.initials,
                                                                                     lanes);
        char* at = initials.at(lane, piece);
        return op_.start(initials.template read<1>(at).step[0]);
      }
    }
    return op_.identity();
  }

  Op op_;
};

}  // namespace

void with_scanner(const ScanPlan& plan, void (*run)(const ScanPlan&, const BlockScanner&)) {
  with_scan_operator<Doubles>(plan.function,
                              [&](auto op) { run(plan, Scanner<decltype(op)>(op)); });
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
