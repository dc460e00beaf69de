// A thread's run: consecutive positions of one line, taken one after another in shared memory.
#pragma once

#include "cuda/scan/segments.h"
#include "cuda/scan/tree.h"

namespace torch_ext::gpu {

template <typename Op>
struct ScanArguments {
  Op op;
  bool exclusive;
  // Whether an input needs more than widening. Input 0 is first cast to the output's dtype.
  bool casts[Op::kInputs];
  Segments segments;
  int64_t first_block;
  uint32_t* tickets;  // Null if no tile waits for another.
  Mailbox<Op>* mailboxes;
  Tiling tiling;
};

// A kernel reads its dtypes at run time, or is compiled for one pair of them.
struct AnyDTypes {
  static constexpr bool kFixed = false;
  static TORCH_EXT_DEVICE DType of(const Tiling& tiling, int role) {
    return role == ScanPlan::kPositions ? DType::Int64 : tiling.image[role].dtype;
  }
};

template <DType kIn, DType kOut = kIn>
struct FixedDTypes {
  static constexpr bool kFixed = true;
  static TORCH_EXT_DEVICE DType of(const Tiling&, int role) {
    return role == ScanPlan::kOutput ? kOut : kIn;
  }
};

template <typename Op, typename DTypes>
class Run {
 public:
  using State = typename Op::State;

  TORCH_EXT_DEVICE Run(const ScanArguments<Op>& arguments, const Tile& tile,
                       const StagedTile (&staged)[ScanPlan::kRoles], int slot)
      : arguments_(arguments), tile_(tile), staged_(staged), outer_(slot) {
    const Tiling& tiling = arguments.tiling;
    inner_ = tiling.inner_lines.split(outer_);
    number_ = tiling.runs.split(outer_);
    const int left = tile.count[kAlong] - number_ * tiling.run_length;
    length_ = !has_line() ? 0 : left < tiling.run_length ? left : tiling.run_length;
    if (!is_segmented()) {
      starts_ = tile.layer == 0 && number_ == 0;
    } else if (length_ > 0) {
      find_starts();
    }
  }

  TORCH_EXT_DEVICE bool has_line() const {
    return inner_ < tile_.count[kInner] && outer_ < tile_.count[kOuter];
  }
  TORCH_EXT_DEVICE int line() const { return outer_ * arguments_.tiling.extent[kInner] + inner_; }
  TORCH_EXT_DEVICE int number() const { return number_; }

  TORCH_EXT_DEVICE Node<Op> total() const { return walk<false>(Op::identity()); }
  TORCH_EXT_DEVICE void write_results(State prefix) const { walk<true>(prefix); }

 private:
  using Value = typename Op::Value;
  using Inputs = typename Op::Inputs;

  using Steps = __uint128_t;  // A bit for each.

  // Results replace inputs, so the compiler cannot move loads ahead of stores by itself.
  static constexpr int kBatch = 8;

  struct Cursor {
    char* address;
    int step;

    TORCH_EXT_DEVICE char* next() { return (address += step) - step; }
  };

  TORCH_EXT_DEVICE bool is_segmented() const { return arguments_.segments.offsets != nullptr; }
  TORCH_EXT_DEVICE bool is_reverse() const { return arguments_.segments.reverse; }
  TORCH_EXT_DEVICE DType dtype(int role) const { return DTypes::of(arguments_.tiling, role); }

  TORCH_EXT_DEVICE int64_t steps_before() const {
    const Tiling& tiling = arguments_.tiling;
    return int64_t{tile_.layer} * tiling.extent[kAlong] + number_ * tiling.run_length;
  }

  TORCH_EXT_DEVICE Cursor cursor(int role) const {
    const Image& image = arguments_.tiling.image[role];
    const int skipped = number_ * arguments_.tiling.run_length;
    const int along = is_reverse() ? tile_.count[kAlong] - 1 - skipped : skipped;
    return {shared_memory() + staged_[role].locate(image, inner_, along, outer_),
            is_reverse() ? -image.pitch[kAlong] : image.pitch[kAlong]};
  }

  // Done once, and while the tile is on its way, so that the walks need not read offsets.
  TORCH_EXT_DEVICE void find_starts() {
    const Segments& segments = arguments_.segments;
    const int64_t origin = steps_before();
    int64_t segment = segment_ = segments.find(origin, 0, segments.count);
    starts_ = segments.start_of(segment) == origin;
    TORCH_EXT_NOT_UNROLLED
    while (++segment < segments.count) {
      const int64_t step = segments.start_of(segment) - origin;
      // Invalid offsets may go backwards.
      if (step <= 0 || step >= length_ || (starts_ >> step) != 0) break;
      starts_ |= Steps{1} << step;
      segment = segments.find_after(origin + step, segment);
    }
  }

  // The state before a step at which the line or a segment starts.
  TORCH_EXT_DEVICE State start([[maybe_unused]] int step) const {
    if constexpr (Op::kTakesInitial) {
      const Image& image = arguments_.tiling.image[ScanPlan::kInitial];
      if (image.data != nullptr) {
        const Segments& segments = arguments_.segments;
        const int64_t segment = segments.find_after(steps_before() + step, segment_);
        const char* address = tile_.first_line(image, ScanPlan::kInitial, size_of(image.dtype)) +
                              inner_ * image.stride[kInner] + outer_ * image.stride[kOuter] +
                              segments.along_axis(segment) * image.stride[kAlong];
        return Op::start(read_cast_element<Value>(address, image.dtype, kAccumulator<Value>));
      }
    }
    return Op::identity();
  }

  TORCH_EXT_DEVICE void read(Cursor (&from)[Op::kInputs], Inputs& inputs) const {
    TORCH_EXT_UNROLLED
    for (int i = 0; i < Op::kInputs; ++i) {
      const int role = ScanPlan::kInput + i;
      if (i > 0 && arguments_.tiling.image[role].data == nullptr) {
        inputs[i] = Value{};
      } else if (!DTypes::kFixed && arguments_.casts[i]) {
        const DType through = i == 0 ? dtype(ScanPlan::kOutput) : kAccumulator<Value>;
        inputs[i] = read_cast_element<Value>(from[i].next(), dtype(role), through);
      } else {
        inputs[i] = read_element<Value>(from[i].next(), dtype(role));
      }
    }
  }

  template <bool kWrites>
  TORCH_EXT_DEVICE Node<Op> walk(State state) const {
    if (length_ <= 0) return {state, false};
    Cursor from[Op::kInputs];
    TORCH_EXT_UNROLLED
    for (int i = 0; i < Op::kInputs; ++i) from[i] = cursor(ScanPlan::kInput + i);
    Cursor output = cursor(ScanPlan::kOutput);
    [[maybe_unused]] Cursor positions{};
    if constexpr (Op::kWritesPositions) positions = cursor(ScanPlan::kPositions);

    const int64_t origin =
        is_reverse() ? arguments_.segments.length - 1 - steps_before() : steps_before();
    const auto take = [&](int step, const Inputs& inputs, bool exclusive) {
      const State term = arguments_.op.lift(inputs, origin + (is_reverse() ? -step : step));
      // The identity is not one for every value: an infinite gate times its zero is NaN.
      const bool is_first = !kWrites && !DTypes::kFixed && step == 0 && !(starts_ & 1);
      const State after = Op::normalize(is_first ? term : Op::combine(state, term));
      if constexpr (kWrites) {
        const State shown = exclusive ? state : after;
        write_element(output.next(), dtype(ScanPlan::kOutput),
                      arguments_.op.project(shown, inputs));
        if constexpr (Op::kWritesPositions) element_at<int64_t>(positions.next()) = shown.position;
      }
      state = after;
    };

    int step = 0;
    Steps starts = starts_;
    if constexpr (DTypes::kFixed) {
      static_assert(!Op::kTakesInitial, "a line's first run begins with the identity here");
      TORCH_EXT_NOT_UNROLLED
      for (; step + kBatch <= length_; step += kBatch, starts >>= kBatch) {
        Inputs batch[kBatch];
        TORCH_EXT_UNROLLED
        for (int i = 0; i < kBatch; ++i) read(from, batch[i]);
        const auto take_all = [&](bool exclusive, uint32_t restarts) {
          TORCH_EXT_UNROLLED
          for (int i = 0; i < kBatch; ++i) {
            if (restarts >> i & 1) state = Op::identity();
            take(step + i, batch[i], exclusive);
          }
        };
        // The usual cases get code without selections.
        if (is_segmented()) {
          take_all(arguments_.exclusive, uint32_t(starts));
        } else if (kWrites && arguments_.exclusive) {
          take_all(true, 0);
        } else {
          take_all(false, 0);
        }
      }
    }
    TORCH_EXT_NOT_UNROLLED
    for (; step < length_; ++step, starts >>= 1) {
      if (starts & 1) state = start(step);
      Inputs inputs;
      read(from, inputs);
      take(step, inputs, arguments_.exclusive);
    }
    return {state, starts_ != 0};
  }

  const ScanArguments<Op>& arguments_;
  const Tile& tile_;
  const StagedTile (&staged_)[ScanPlan::kRoles];
  int inner_, number_, outer_;
  int length_;
  Steps starts_ = 0;     // Where the line or a segment starts.
  int64_t segment_ = 0;  // The one that holds the run's first position.
};

}  // namespace torch_ext::gpu
