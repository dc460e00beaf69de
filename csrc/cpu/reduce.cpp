#include "cpu/reduce.h"

#include <algorithm>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/subnormals.h"
#include "plan/device_kernel.h"
#include "plan/reduce.h"

namespace torch_ext::cpu {
namespace {

void launch(const ReducePlan& plan, c10::Device) {
  constexpr int64_t kElementsPerThread = 1 << 16;
  const int64_t bytes = size_of(plan.reduction.element);
  const int threads = threads_for(plan.ranks * plan.count, kElementsPerThread);
  const int64_t share = ((plan.count + threads - 1) / threads + 63) / 64 * 64;
  run_on_threads(threads, [&](int thread) {
    const int64_t first = thread * share;
    if (first >= plan.count) return;
    char* input = static_cast<char*>(const_cast<void*>(plan.input));
    std::vector<ReduceOperand> sources(plan.ranks);
    for (int64_t rank = 0; rank < plan.ranks; ++rank) {
      sources[rank] = {input + (rank * plan.rank_stride + first) * bytes, false};
    }
    const ReduceOperand target{static_cast<char*>(plan.output) + first * bytes, false};
    const int64_t count = std::min(share, plan.count - first);
    const ReduceTask task{&plan.reduction, target, sources.data(), plan.ranks, count, false};
    const KeepingSubnormals exact;
    TORCH_EXT_FOR_CURRENT_ISA(run_batch)(&task, nullptr, 0);
  });
}

const DeviceKernel<ReducePlan> registered(c10::DeviceType::CPU, &launch);

}  // namespace
}  // namespace torch_ext::cpu
