#include "comm/shm/batch.h"

#include <algorithm>

namespace torch_ext::comm {
namespace {

// More streams than this outrun the processor's prefetchers and write buffers.
constexpr size_t kMaxCopies = 3;

}  // namespace

void Batch::add(const cpu::CopyTask& copy) {
  if (!can_join(copy)) flush();
  copies_.push_back(copy);
}

void Batch::add(const cpu::ReduceTask& task) {
  flush();
  sources_.assign(task.sources, task.sources + task.source_count);
  task_ = task;
  task_->sources = sources_.data();
}

void Batch::flush() {
  if (!task_ && copies_.empty()) return;

  kernel_(task_ ? &*task_ : nullptr, copies_.data(), copies_.size());
  task_.reset();
  copies_.clear();
}

Batch::Range Batch::range_of(cpu::ReduceOperand operand) const {
  return {operand.data, task_->count * task_->element_bytes(operand)};
}

bool Batch::can_join(const cpu::CopyTask& copy) const {
  const Range read{copy.source, copy.bytes}, written{copy.target, copy.bytes};
  const auto conflicts = [&](const cpu::CopyTask& earlier) {
    const Range target{earlier.target, earlier.bytes};
    return target.overlaps(read) || target.overlaps(written) ||
           written.overlaps({earlier.source, earlier.bytes});
  };
  if (copies_.size() == kMaxCopies || std::ranges::any_of(copies_, conflicts)) return false;
  if (!task_) return true;
  const Range result = range_of(task_->target);
  const auto overwritten = [&](cpu::ReduceOperand source) {
    return written.overlaps(range_of(source));
  };
  return (read.begin == result.begin || !read.overlaps(result)) && !written.overlaps(result) &&
         std::ranges::none_of(sources_, overwritten);
}

}  // namespace torch_ext::comm
