// The inner loops: a thread takes the steps of its run one after another.
//
// It takes them in the kernel's form (form.h), a batch at a time. If a value in a batch is not
// ordinary, that is, outside the form's range, the batch writes nothing, and is taken again step by
// step with the same arithmetic. From the step that fails until the next reset or segment, the walk
// uses WideForm. So an output's bits depend neither on later elements, nor on those of other
// segments.
#pragma once

#include "cuda/scan/arguments.h"

namespace torch_ext::gpu {

using StepMask = __uint128_t;  // A bit for each step of a run.

// The steps in a batch. This divides the usual lengths of a run. A batch loads all its inputs
// first: results replace inputs in shared memory, so the compiler cannot reorder the two by itself.
constexpr int kBatch = 11;

template <typename Op, typename Form>
class Walker {
 public:
  using State = typename Op::State;

  // `origin` is the position of step 0 along the scanned axis.
  TORCH_EXT_DEVICE Walker(const ScanArguments<Op>& arguments, int64_t origin)
      : arguments_(arguments), origin_(origin) {}

  RunOperand operand[ScanPlan::kRoles];

  // Both take the steps from `begin` to `end`. `starts` marks those at which a segment starts.
  TORCH_EXT_DEVICE Node<Op> total(int begin, int end, StepMask starts) const {
    return walk<true>(begin, end, starts, Op::identity());
  }
  TORCH_EXT_DEVICE void write_outputs(int begin, int end, StepMask starts, State state) const {
    walk<false>(begin, end, starts, state);
  }

 private:
  using Wide = WideForm<Op>;

  // A bit for each step of a batch.
  struct Restarts {
    uint32_t all;     // Where the state becomes the identity.
    uint32_t resets;  // Those of them that the reset mask asks for.
  };

  template <bool kTotal>
  TORCH_EXT_DEVICE Node<Op> walk(const int begin, const int end, StepMask starts,
                                 State wide) const {
    constexpr bool kIsWide = std::is_same_v<Form, Wide>;
    const bool can_narrow = !kIsWide && arguments_.access != Access::kNever;

    // The state is in `narrow` while is_narrow holds, and otherwise in `wide`.
    [[maybe_unused]] typename Form::State narrow = Form::identity();
    bool is_narrow = can_narrow;
    uint32_t restarted = 0;
    if constexpr (!kIsWide && !kTotal) {
      narrow = Form::narrow(wide);
      is_narrow &= Form::template is_ordinary<kTotal>(narrow);
    }

    // The caller handles a segment that starts at `begin`.
    starts &= ~(StepMask{1} << begin);
    int step = begin;
    const auto take_batches = [&](auto& state) {
      if (arguments_.access != Access::kInBatches) return;
      TORCH_EXT_NOT_UNROLLED
      for (; step + kBatch <= end; step += kBatch) {
        const Restarts restarts = find_restarts<kBatch>(step, starts);
        if (!take<Form, kTotal, kBatch>(step, restarts, state)) break;
        restarted |= restarts.all;
      }
    };

    TORCH_EXT_NOT_UNROLLED
    do {
      if constexpr (!kIsWide) {
        if (is_narrow) {
          take_batches(narrow);
          wide = Op::identity();  // So that it holds no registers during the batches.
        }
      } else if constexpr (Wide::kIsUnrolled) {
        take_batches(wide);
      }
      const int stop = step + kBatch < end ? step + kBatch : end;
      TORCH_EXT_NOT_UNROLLED
      for (; step < stop; ++step) {
        const Restarts restarts = find_restarts<1>(step, starts);
        restarted |= restarts.all;
        if constexpr (!kIsWide) {
          if (restarts.all != 0) is_narrow = can_narrow, narrow = Form::identity();
          if (is_narrow && take<Form, kTotal, 1>(step, restarts, narrow)) continue;
          if (is_narrow) wide = Form::template widen<kTotal>(narrow);
        }
        take<Wide, kTotal, 1>(step, restarts, wide);
        if constexpr (!kIsWide && !kTotal && Op::kInputs == 1) {
          // An exclusive output does not depend on the element that was not ordinary, so it comes
          // from the float32 state, as it would have without that element.
          if (is_narrow && arguments_.exclusive)
            write(step, Form::project(arguments_.op, narrow, {}));
        }
        is_narrow = false;
      }
    } while (step < end);

    if constexpr (!kIsWide && kTotal) {
      if (is_narrow) wide = Form::template widen<kTotal>(narrow);
    }
    return {wide, restarted != 0};
  }

  TORCH_EXT_DEVICE bool has_restarts() const {
    return arguments_.has(ScanPlan::kReset) || arguments_.segments.offsets != nullptr;
  }

  template <int kCount>
  TORCH_EXT_DEVICE Restarts find_restarts(int step, StepMask starts) const {
    if (!has_restarts()) return {0, 0};
    uint32_t resets = 0;
    if (arguments_.has(ScanPlan::kReset)) {
      resets = operand[ScanPlan::kReset].template read_mask<kCount>(step);
    }
    return {resets | (uint32_t(starts >> step) & ((1u << kCount) - 1)), resets};
  }

  // Takes kCount steps in form F. Returns false, having changed no state and no output, unless all
  // are ordinary.
  template <typename F, bool kTotal, int kCount>
  TORCH_EXT_DEVICE bool take(int step, Restarts restarts, typename F::State& state) const {
    using Inputs = typename F::Inputs;
    const Op& op = arguments_.op;
    decltype(Inputs::first) first[kCount];
    decltype(Inputs::second) second[kCount];
    decltype(Inputs::third) third[kCount] = {};
    read(0, step, first);
    read(1, step, second);
    if (arguments_.has(ScanPlan::kInput + 2)) read(2, step, third);

    typename F::State after = state;
    decltype(F::project(op, state, {})) output[kCount];
    bool is_ordinary = true;
    const auto compute = [&](Restarts restarts, bool exclusive) {
      TORCH_EXT_UNROLLED
      for (int i = 0; i < kCount; ++i) {
        const Inputs inputs{first[i], second[i], third[i]};
        const typename F::State before = restarts.all >> i & 1 ? F::identity() : after;
        const int64_t position = origin_ + (arguments_.segments.reverse ? -(step + i) : step + i);
        after = F::take(op, before, inputs, {position, bool(restarts.resets >> i & 1)});
        is_ordinary &= F::template is_ordinary<kTotal>(after);
        if constexpr (!kTotal) {
          output[i] = F::project(op, exclusive ? before : after, inputs);
          if constexpr (std::is_same_v<decltype(output), CheckedFloat[kCount]>) {
            is_ordinary &= output[i].is_ordinary;
          }
          if constexpr (Op::kWritesPositions) {
            if (arguments_.has(ScanPlan::kPositions)) {
              operand[ScanPlan::kPositions].template at<int64_t>(step + i) = after.position;
            }
          }
        }
      }
    };
    // The usual case, with no restarts, gets its own code without selects. All threads take the
    // same branch.
    const bool exclusive = !kTotal && !Op::kWritesPositions && arguments_.exclusive;
    constexpr bool kUsual = !kTotal && kIsUsuallyExclusive<F>;
    if (kCount == 1 || exclusive != kUsual || has_restarts()) {
      compute(restarts, exclusive);
    } else {
      compute({0, 0}, kUsual);
    }

    if (!is_ordinary) return false;
    if constexpr (!kTotal) operand[ScanPlan::kOutput].write(output_dtype(), step, output);
    state = after;
    return true;
  }

  template <typename T, int kCount>
  TORCH_EXT_DEVICE void read(int input, int step, T (&values)[kCount]) const {
    operand[ScanPlan::kInput + input].read(arguments_.input[input], step, values);
  }

  template <typename T>
  TORCH_EXT_DEVICE void write(int step, T value) const {
    const T values[] = {value};
    operand[ScanPlan::kOutput].write(output_dtype(), step, values);
  }

  TORCH_EXT_DEVICE DType output_dtype() const {
    return arguments_.tiling.image[ScanPlan::kOutput].dtype;
  }

  const ScanArguments<Op>& arguments_;
  int64_t origin_;
};

}  // namespace torch_ext::gpu
