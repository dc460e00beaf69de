#include "cpu/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>

namespace torch_ext::cpu {

int threads_for(int64_t work, int64_t grain) {
  if (work < 2 * grain || at::in_parallel_region()) return 1;
  return static_cast<int>(std::min<int64_t>(work / grain, at::get_num_threads()));
}

void run_on_threads(int threads, void (*task)(const void*, int), const void* context) {
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) task(context, static_cast<int>(thread));
  });
}

}  // namespace torch_ext::cpu
