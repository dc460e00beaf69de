// An operator's BlockScanner. The build compiles this file once for each operator in the table of
// math/scan/kind.h, with that operator and its header as macros.

// Interleaves the long, independent chains of neighbouring steps, which GCC does not do unasked on
// x86. Before GCC 12 this pragma would drop other flags, and clang needs none.
#if defined(__AVX512F__) && !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "cpu/kernels/scan/loops/exact_walk.h"
#include "cpu/kernels/scan/loops/loops.h"
#include "cpu/kernels/scan/loops/packed_walk.h"
#include "cpu/kernels/scan/loops/tile_fold.h"
#include TORCH_EXT_OPERATOR_HEADER

namespace torch_ext::cpu::TORCH_EXT_ISA {
namespace {

template <typename Op>
class Scanner final : public BlockScanner {
  using State = typename Op::State;
  using Values = Access<typename Op::Value>;
  // Steps in lanes take about twice the combinations that two passes do.
  static constexpr bool kTakesSteps = Op::kIsExact && Tuning<Op>::kCost <= 2;
  static constexpr bool kPacksLines =
      kSpecializes && Op::kInputs == 1 && !Op::kWritesPositions && Tuning<Op>::kCost <= 3;

 public:
  explicit Scanner(const Op& op) : op_(op) {
    element = !Values::kFloating    ? DType::Int64
              : Values::kParts == 2 ? DType::Complex128
                                    : DType::Float64;
    lanes = kLanes;
    state_bytes = sizeof(State);
    progress_bytes = Progress<Op>::kBytes;
    casts_input = Op::kCastsInput;
    takes_steps = kTakesSteps;
    tile_bytes = kTile * sizeof(typename FastPath<Op>::Tile);
    cost = Tuning<Op>::kCost * Values::kParts;
  }

  void write_outputs(const Block& block) const override { sweep(block, true); }
  void skip_outputs(const Block& block) const override { sweep(block, false); }

  void fold_tiles(const Block& block, const Piece* tiles, void* prefix) const override {
    TileFold<Op>(op_, block, tiles).run(*static_cast<State*>(prefix));
  }

 private:
  void sweep(const Block& block, bool writes) const {
    if constexpr (kTakesSteps) {
      if (block.lanes_are == LanesAre::Steps) {
        return (writes ? ExactWalk<Op, true>::run : ExactWalk<Op, false>::run)(op_, block);
      }
    }
    const bool of_lines = block.lanes_are == LanesAre::Lines;
    const auto run = !of_lines
                         ? (writes ? Loops<Op, Pass::Replay>::run : Loops<Op, Pass::Record>::run)
                     : block.resets ? Loops<Op, Pass::LinesWithResets>::run
                                    : Loops<Op, Pass::Lines>::run;
    int64_t done = 0;
    if constexpr (kPacksLines) {
      if (of_lines && writes) done = PackedWalk<Op>::run(op_, block);
    }
    const int64_t full = (block.width - done) / kLanes;
    int rest = (block.width - done) % kLanes;
    if (full > 0) run(op_, block, {0, full, done, kLanes, writes});
    if (rest == 0) return;
    // A last vector that shares lines with the one before is faster than a partly empty one.
    if (block.width > kLanes && !block.in_place && of_lines) rest = kLanes;
    run(op_, block, {full, 1, block.width - rest, rest, writes});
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
