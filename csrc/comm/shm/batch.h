// Collects consecutive copies and a reduction, so that one kernel call can interleave them. When
// data comes from another core's cache, a lone copy leaves either the loads or the stores idle.
// The result is the same as if they ran one after another.
#pragma once

#include <optional>
#include <vector>

#include "cpu/reduce.h"

namespace torch_ext::comm {

class Batch {
 public:
  explicit Batch(cpu::BatchKernel* kernel) : kernel_(kernel) {}

  void add(const cpu::CopyTask& copy);
  void add(const cpu::ReduceTask& task);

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
  bool can_join(const cpu::CopyTask& copy) const;

  cpu::BatchKernel* const kernel_;
  std::optional<cpu::ReduceTask> task_;
  std::vector<cpu::ReduceOperand> sources_;
  std::vector<cpu::CopyTask> copies_;
};

}  // namespace torch_ext::comm
