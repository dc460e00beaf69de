#include "cpu/reduce.h"

#include <algorithm>
#include <climits>
#include <optional>
#include <span>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/subnormals.h"
#include "plan/device_kernel.h"
#include "plan/reduce.h"

namespace torch_ext::cpu {
namespace {

// Runs the part of a batch that writes bytes [begin, end) of each target. Cutting all at the same
// offsets keeps a copy of the reduction's result on the thread that computes it.
void run_part(const ReduceTask* task, const CopyTask* copies, int copy_count, size_t begin,
              size_t end) {
  std::vector<CopyTask> parts;
  for (const CopyTask& copy : std::span(copies, copy_count)) {
    if (begin >= copy.bytes) continue;
    const size_t bytes = std::min(end, copy.bytes) - begin;
    parts.push_back({copy.target + begin, copy.source + begin, bytes, copy.stream});
  }
  std::optional<ReduceTask> part;
  std::vector<ReduceOperand> sources;
  if (task && begin < task->target_bytes()) {
    const int64_t first = begin / task->element_bytes(task->target);
    const auto advance = [&](ReduceOperand operand) {
      return ReduceOperand{operand.data + first * task->element_bytes(operand), operand.partial};
    };
    for (int64_t i = 0; i < task->source_count; ++i) sources.push_back(advance(task->sources[i]));
    part = *task;
    part->target = advance(task->target);
    part->sources = sources.data();
    part->count = (std::min(end, task->target_bytes()) - begin) / task->element_bytes(task->target);
  }
  const KeepingSubnormals exact;
  TORCH_EXT_FOR_CURRENT_ISA(run_batch)(part ? &*part : nullptr, parts.data(), parts.size());
}

void launch(const ReducePlan& plan, c10::Device) {
  char* input = static_cast<char*>(const_cast<void*>(plan.input));
  std::vector<ReduceOperand> sources(plan.ranks);
  for (int64_t rank = 0; rank < plan.ranks; ++rank) {
    sources[rank] = {input + rank * plan.rank_stride * size_of(plan.reduction.element), false};
  }
  const ReduceOperand target{static_cast<char*>(plan.output), false};
  const ReduceTask task{&plan.reduction, target, sources.data(), plan.ranks, plan.count, false};
  run_batch_on_threads(&task, nullptr, 0, INT_MAX);
}

const DeviceKernel<ReducePlan> registered(c10::DeviceType::CPU, &launch);

}  // namespace

void run_batch_on_threads(const ReduceTask* task, CopyTask* copies, int copy_count,
                          int max_threads) {
  constexpr int64_t kBytesReadPerThread = 96 << 10;
  size_t longest = task ? task->target_bytes() : 0, read = task ? longest * task->source_count : 0;
  for (const CopyTask& copy : std::span(copies, copy_count)) {
    longest = std::max(longest, copy.bytes);
    read += copy.bytes;
  }
  const int threads =
      max_threads == 1 ? 1 : std::min(max_threads, threads_for(read, kBytesReadPerThread));
  if (threads == 1) {
    const KeepingSubnormals exact;
    return TORCH_EXT_FOR_CURRENT_ISA(run_batch)(task, copies, copy_count);
  }
  const size_t share = ((longest + threads - 1) / threads + 1023) / 1024 * 1024;
  run_on_threads(threads, [&](int thread) {
    run_part(task, copies, copy_count, thread * share, (thread + 1) * share);
  });
}

}  // namespace torch_ext::cpu
