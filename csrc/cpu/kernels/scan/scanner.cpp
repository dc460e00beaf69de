// An operator's BlockScanner. The build compiles this file once for each operator in the table of
// math/scan/kind.h, with that operator and its header as macros.

#include "cpu/kernels/scan/exact_walk.h"
#include "cpu/kernels/scan/loops.h"
#include "cpu/kernels/scan/words.h"
#include TORCH_EXT_OPERATOR_HEADER

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

template <typename Op>
class Scanner final : public BlockScanner {
  using State = typename Op::State;
  using Values = Access<typename Op::Value>;
  // Steps in lanes take about twice the combinations that two passes do.
  static constexpr bool kTakesSteps = Op::kIsExact && Tuning<Op>::kCost <= 2;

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
    cost = Tuning<Op>::kCost * Values::kParts;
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
          prefix = W::get_lane(start_of_segment(op_, block, tile, 0, 1), 0);
        }
        W::set_lane(progress[v].prefix, lane, prefix);
        prefix = op_.normalize(op_.combine(prefix, W::get_lane(progress[v].running, lane)));
      });
    }
    *static_cast<State*>(shared) = prefix;
  }

 private:
  template <Pass kOfLines, Pass kOfTiles>
  void sweep(const Block& block) const {
    if constexpr (kTakesSteps) {
      if (block.lanes_are == LanesAre::Steps) {
        return ExactWalk<Op, kOfLines == Pass::Write>::run(op_, block);
      }
    }
    const auto run =
        block.lanes_are == LanesAre::Tiles ? Loops<Op, kOfTiles>::run : Loops<Op, kOfLines>::run;
    auto* progress = static_cast<Progress<State>*>(block.progress);
    const int64_t full = block.width / kLanes;
    int rest = block.width % kLanes;
    if (full > 0) run(op_, block, {0, full, kLanes, progress});
    if (rest == 0) return;
    // A last vector that shares lines with the one before is faster than a partly empty one.
    if (full > 0 && !block.in_place && block.lanes_are == LanesAre::Lines) rest = kLanes;
    run(op_, block, {block.width - rest, 1, rest, progress + full});
  }

  Op op_;
};

}  // namespace

template <typename Op>
void scan_with(const Op& op, const ScanPlan& plan) {
  scan_blocks(plan, Scanner<Op>(op));
}

using Real = Doubles;
using Signed = SignedLanes<Real>;
using Unsigned = UnsignedLanes<Real>;
template void scan_with(const TORCH_EXT_OPERATOR&, const ScanPlan&);

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
