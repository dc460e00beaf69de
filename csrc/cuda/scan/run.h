// A thread's run: consecutive positions of one line. This class finds where the run lies and where
// segments start in it, and reads and writes the segments' initial and final states. walk.h has the
// loops over its positions, which are called steps.
#pragma once

#include "cuda/scan/walk.h"

namespace torch_ext::gpu {

template <typename Op, typename Form>
class Run {
 public:
  using State = typename Op::State;

  TORCH_EXT_DEVICE Run(const ScanArguments<Op>& arguments, const Tile& tile,
                       const StagedOperands& staged, int slot)
      : arguments_(arguments), tile_(tile), staged_(staged), outer_(slot) {
    const Tiling& tiling = arguments.tiling;
    inner_ = tiling.inner_lines.split(outer_);
    number_ = tiling.runs.split(outer_);
    const int left = tile.count[kAlong] - number_ * tiling.run_length;
    const bool has_line = inner_ < tile.count[kInner] && outer_ < tile.count[kOuter];
    length_ = !has_line ? 0 : left < tiling.run_length ? left : tiling.run_length;
    starts_ = steps_before() == 0;
    if (segments().offsets != nullptr && length_ > 0) find_starts();
  }

  // The index of the run's line, and of the run along that line, both within the tile.
  TORCH_EXT_DEVICE int line() const { return outer_ * arguments_.tiling.extent[kInner] + inner_; }
  TORCH_EXT_DEVICE int number() const { return number_; }

  // Returns the run's total. Also writes the final state of each segment that ends in the run,
  // unless that depends on earlier runs. Final states are combined in float64, so that a stream of
  // short calls keeps its precision.
  TORCH_EXT_DEVICE Node<Op> total() {
    Node<Op> node{Op::identity(), false};
    if (ends_line(length_) && !has_final()) return node;
    TORCH_EXT_NOT_UNROLLED
    for (int begin = 0, end; begin < length_; begin = end) {
      end = end_of_part(begin);
      node = walker().total(begin, end, starts_);
      if (starts_segment(begin)) node = join({start(begin), true}, node);
      if (has_final() && (starts_segment(end) || ends_line(end))) {
        if (node.restarts) {
          write_final(begin, node.state);
        } else {
          first_part_ = node.state, final_needs_prefix_ = true;
        }
      }
    }
    return node;
  }

  // `prefix` is the total of the line's earlier runs.
  TORCH_EXT_DEVICE void write_results(State prefix) const {
    if (final_needs_prefix_) write_final(0, Op::normalize(Op::combine(prefix, first_part_)));
    TORCH_EXT_NOT_UNROLLED
    for (int begin = 0, end; begin < length_; begin = end) {
      end = end_of_part(begin);
      walker().write_outputs(begin, end, starts_, starts_segment(begin) ? start(begin) : prefix);
      prefix = Op::identity();  // So that it holds no registers during the walk.
    }
  }

 private:
  using Value = typename Op::Value;

  TORCH_EXT_DEVICE const Segments& segments() const { return arguments_.segments; }
  TORCH_EXT_DEVICE bool has_initial() const {
    return Op::kTakesInitial && arguments_.has(ScanPlan::kInitial);
  }
  TORCH_EXT_DEVICE bool has_final() const {
    return Op::kTakesInitial && arguments_.has(ScanPlan::kFinal);
  }

  TORCH_EXT_DEVICE int64_t steps_before() const {
    const Tiling& tiling = arguments_.tiling;
    return int64_t{tile_.layer} * tiling.extent[kAlong] + number_ * tiling.run_length;
  }
  TORCH_EXT_DEVICE bool ends_line(int step) const {
    return steps_before() + step == segments().length;
  }
  TORCH_EXT_DEVICE bool starts_segment(int step) const { return starts_ >> step & 1; }

  // Where segments have initial or final states, each one's part of the run is walked by itself.
  TORCH_EXT_DEVICE int end_of_part(int step) const {
    if (!has_initial() && !has_final()) return length_;
    const StepMask later = (starts_ | StepMask{1} << length_) >> (step + 1);
    const StepMask gap = ~later & (later - 1);
    return step + 1 + __builtin_popcountll(uint64_t(gap)) +
           __builtin_popcountll(uint64_t(gap >> 64));
  }

  // Marks the segments' starts in `starts_`, so that the walks need not read offsets. It runs while
  // the tile is being copied to shared memory.
  TORCH_EXT_DEVICE void find_starts() {
    const int64_t origin = steps_before();
    int64_t segment = segment_ = segments().find(origin, 0, segments().count);
    starts_ |= segments().start_of(segment) == origin;
    TORCH_EXT_NOT_UNROLLED
    while (++segment < segments().count) {
      const int64_t step = segments().start_of(segment) - origin;
      // Invalid offsets may go backwards.
      if (step <= 0 || step > length_ || (starts_ >> step) != 0) break;
      starts_ |= StepMask{1} << step;
      segment = segments().find_after(origin + step, segment);
    }
  }

  TORCH_EXT_DEVICE Walker<Op, Form> walker() const {
    const bool reverse = segments().reverse;
    const int skipped = number_ * arguments_.tiling.run_length;
    const int along = reverse ? tile_.count[kAlong] - 1 - skipped : skipped;
    Walker<Op, Form> walker(arguments_, tile_.first[kAlong] + along);
    TORCH_EXT_UNROLLED
    for (int role = 0; role < ScanPlan::kRoles; ++role) {
      const int pitch = arguments_.tiling.image[role].pitch[kAlong];
      walker.operand[role] = {staged_.locate(role, inner_, along, outer_),
                              reverse ? -pitch : pitch};
    }
    return walker;
  }

  // The element of kInitial or kFinal for the segment that holds a step.
  TORCH_EXT_DEVICE char* segment_element(int role, int step) const {
    const Image& image = arguments_.tiling.image[role];
    const Tile tile(arguments_.tiling, not_hoisted(tile_.number), false);
    const int64_t segment = segments().find_after(
        tile.first[kAlong] + not_hoisted(number_) * arguments_.tiling.run_length + step, segment_);
    return tile.first_line(arguments_.tiling, role) + not_hoisted(inner_) * image.stride[kInner] +
           not_hoisted(outer_) * image.stride[kOuter] +
           segments().along_axis(segment) * image.stride[kAlong];
  }

  // The state before a step at which the line or a segment starts.
  TORCH_EXT_DEVICE State start([[maybe_unused]] int step) const {
    if constexpr (Op::kTakesInitial) {
      if (has_initial()) {
        const DType dtype = arguments_.tiling.image[ScanPlan::kInitial].dtype;
        const char* address = segment_element(ScanPlan::kInitial, step);
        return Op::start(read_cast_element<Value>(address, dtype, kAccumulator<Value>));
      }
    }
    return Op::identity();
  }

  TORCH_EXT_DEVICE void write_final([[maybe_unused]] int step, [[maybe_unused]] State state) const {
    if constexpr (Op::kTakesInitial) {
      const Value value = arguments_.op.final_value(state);
      if constexpr (std::is_same_v<Op, CheckedSum<int64_t>>) {
        TORCH_EXT_KERNEL_ASSERT(value >= 0,
                                "lengths_to_offsets: a length is negative, or the total overflows");
      }
      char* address = segment_element(ScanPlan::kFinal, step);
      const DType dtype = arguments_.tiling.image[ScanPlan::kFinal].dtype;
      write_element(address, Op::kIsInteger ? dtype : kAccumulator<Value>, value);
    }
  }

  const ScanArguments<Op>& arguments_;
  const Tile& tile_;
  const StagedOperands& staged_;
  int inner_, number_, outer_;
  int length_;
  StepMask starts_;      // Where the line or a segment starts, up to one step past the run.
  int64_t segment_ = 0;  // The segment that holds the run's first position.
  bool final_needs_prefix_ = false;
  State first_part_{};
};

}  // namespace torch_ext::gpu
