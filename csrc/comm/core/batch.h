// Consecutive copies and reductions, put off so that the kernel can run them side by side. Between
// cores, each alone leaves the loads or the stores idle. The result is that of running them in
// turn.
#pragma once

#include <optional>
#include <vector>

#include "cpu/reduce.h"

namespace torch_ext::comm {

class Batch {
 public:
  explicit Batch(cpu::BatchKernel* kernel) : kernel_(kernel) {}

  void add(const cpu::Move& move);
  void add(const cpu::Merge& merge);

  // Runs all that was added.
  void flush();

 private:
  struct Range {
    const char* begin;
    size_t bytes;

    bool overlaps(Range other) const {
      return begin < other.begin + other.bytes && other.begin < begin + bytes;
    }
  };

  Range range_of(cpu::ReduceOperand operand) const;
  bool can_join(const cpu::Move& move) const;

  cpu::BatchKernel* const kernel_;
  std::optional<cpu::Merge> merge_;
  std::vector<cpu::ReduceOperand> sources_;
  std::vector<cpu::Move> moves_;
};

}  // namespace torch_ext::comm
