// How a selective scan is divided. Columns (see math/selective_scan.h) are independent, so a thread
// takes a strip of adjacent columns through all time steps. Time is cut into runs, each of which
// starts from an initial state or from zero. Runs are cut into chunks, whose operands fit the
// cache.
#pragma once

#include <algorithm>

#include "plan/selective_scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

using Operand = SelectiveScanPlan::Operand;

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Adjacent columns of one batch row and one group: some whole heads, or a part of one wide head.
struct Strip {
  int64_t row, group, first_head, first_of_width;
  int heads, width;

  int columns() const { return heads * width; }

  // The strip's first element of an operand.
  void* start(const Operand& operand, int64_t step) const {
    return at(operand,
              step * operand.step + first_head * operand.head + first_of_width * operand.width);
  }

  // The strip's first element of B or C, which are indexed by group instead of by head.
  void* start_of_group(const Operand& operand, int64_t step) const {
    return at(operand, step * operand.step + group * operand.head);
  }

  bool has_one_stride(const Operand& operand) const {
    return heads == 1 || width == 1 || operand.head == width * operand.width;
  }

  int64_t stride(const Operand& operand) const { return width == 1 ? operand.head : operand.width; }

  // Calls visit(data, first column, columns) for each stretch of columns that are stride() apart.
  template <typename Visit>
  void each_stretch(const Operand& operand, int64_t step, Visit visit) const {
    char* data = static_cast<char*>(start(operand, step));
    if (has_one_stride(operand)) return visit(data, 0, columns());
    for (int head = 0; head < heads; ++head) {
      visit(data + head * operand.head * size_of(operand.dtype), head * width, width);
    }
  }

 private:
  void* at(const Operand& operand, int64_t offset) const {
    return static_cast<char*>(operand.data) + (row * operand.row + offset) * size_of(operand.dtype);
  }
};

// All strips of at most `columns` columns, in the order of memory.
class Strips {
 public:
  Strips(const SelectiveScanPlan& plan, int columns)
      : plan_(&plan),
        width_(std::min<int64_t>(plan.width, columns)),
        heads_(std::min<int64_t>(columns / width_, plan.heads / plan.groups)),
        per_head_(divide_up(plan.width, width_)),
        per_group_(divide_up(plan.heads / plan.groups, heads_) * per_head_) {}

  int64_t count() const { return plan_->batch * plan_->groups * per_group_; }
  int64_t per_head() const { return per_head_; }
  int most_columns() const { return heads_ * width_; }

  Strip operator[](int64_t index) const {
    const int64_t group_heads = plan_->heads / plan_->groups;
    const int64_t outer = index / per_group_, inner = index % per_group_;
    const int64_t group = outer % plan_->groups, head = inner / per_head_ * heads_;
    const int64_t first_of_width = inner % per_head_ * width_;
    return {outer / plan_->groups,
            group,
            group * group_heads + head,
            first_of_width,
            static_cast<int>(std::min(heads_, group_heads - head)),
            static_cast<int>(std::min(width_, plan_->width - first_of_width))};
  }

 private:
  const SelectiveScanPlan* plan_;
  int64_t width_, heads_, per_head_, per_group_;
};

// Steps from a segment's start or a reset to the next of either. An empty segment is an empty run.
struct Run {
  int64_t segment, begin, end;
  bool takes_initial, gives_final;
};

template <typename Visit>
void each_run(const SelectiveScanPlan& plan, int64_t row, Visit visit) {
  const Operand& reset = plan.reset;
  const auto resets_at = [&](int64_t step) {
    return static_cast<const uint8_t*>(reset.data)[row * reset.row + step * reset.step] != 0;
  };
  for (int64_t segment = 0; segment < plan.segments; ++segment) {
    const int64_t first = plan.offsets ? plan.offsets[segment] : 0;
    const int64_t last = plan.offsets ? plan.offsets[segment + 1] : plan.length;
    int64_t begin = first;
    do {
      int64_t end = last;
      bool is_reset = false;
      if (reset.data && begin < last) {
        is_reset = resets_at(begin);
        for (end = begin + 1; end < last && !resets_at(end);) ++end;
      }
      visit(Run{segment, begin, end, !is_reset, end == last});
      begin = end;
    } while (begin < last);
  }
}

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
