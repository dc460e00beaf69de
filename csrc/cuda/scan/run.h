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
  uint32_t first_tile;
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
    if (is_segmented() && length_ > 0) {
      segment_ = arguments.segments.find(steps_before(), 0, arguments.segments.count);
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

  // The step of this run at which a segment starts, or the run's length if it starts later.
  TORCH_EXT_DEVICE int step_of(int64_t segment) const {
    const int64_t step = arguments_.segments.start_of(segment) - steps_before();
    return step < 0 ? -1 : step < length_ ? int(step) : length_;
  }

  TORCH_EXT_DEVICE State start(int64_t segment) const {
    if constexpr (Op::kTakesInitial) {
      const Image& image = arguments_.tiling.image[ScanPlan::kInitial];
      if (image.data != nullptr) {
        const char* address = tile_.first_line(image, ScanPlan::kInitial, size_of(image.dtype)) +
                              inner_ * image.stride[kInner] + outer_ * image.stride[kOuter] +
                              arguments_.segments.along_axis(segment) * image.stride[kAlong];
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

    int64_t segment = segment_;
    bool restarts = is_segmented() ? step_of(segment) == 0 : tile_.layer == 0 && number_ == 0;
    if (restarts) state = start(segment);

    const int64_t origin =
        is_reverse() ? arguments_.segments.length - 1 - steps_before() : steps_before();
    const auto take = [&](int step, const Inputs& inputs, bool exclusive) {
      const State term =
          arguments_.op.template lift<false>(inputs, origin + (is_reverse() ? -step : step));
      // The identity is not one for every value: an infinite gate times its zero is NaN.
      const bool is_first = !kWrites && !DTypes::kFixed && step == 0 && !restarts;
      const State after = Op::settle(is_first ? term : Op::combine(state, term));
      if constexpr (kWrites) {
        const State shown = exclusive ? state : after;
        write_element(output.next(), dtype(ScanPlan::kOutput),
                      arguments_.op.project(shown, inputs));
        if constexpr (Op::kWritesPositions) element_at<int64_t>(positions.next()) = shown.position;
      }
      state = after;
    };

    int step = 0;
    int boundary = is_segmented() ? step_of(segment + 1) : length_;
    if constexpr (DTypes::kFixed) {
      TORCH_EXT_NOT_UNROLLED
      for (; step + kBatch <= boundary; step += kBatch) {
        Inputs batch[kBatch];
        TORCH_EXT_UNROLLED
        for (int i = 0; i < kBatch; ++i) read(from, batch[i]);
        const auto take_all = [&](bool exclusive) {
          TORCH_EXT_UNROLLED
          for (int i = 0; i < kBatch; ++i) take(step + i, batch[i], exclusive);
        };
        kWrites&& arguments_.exclusive ? take_all(true) : take_all(false);
      }
    }
    TORCH_EXT_NOT_UNROLLED
    for (; step < length_; ++step) {
      if (step == boundary) {
        segment = arguments_.segments.find_after(steps_before() + step, segment);
        boundary = step_of(segment + 1);
        state = start(segment);
        restarts = true;
      }
      Inputs inputs;
      read(from, inputs);
      take(step, inputs, arguments_.exclusive);
    }
    return {state, restarts};
  }

  const ScanArguments<Op>& arguments_;
  const Tile& tile_;
  const StagedTile (&staged_)[ScanPlan::kRoles];
  int inner_, number_, outer_;
  int length_;
  int64_t segment_ = 0;  // The one that holds the run's first position.
};

}  // namespace torch_ext::gpu
