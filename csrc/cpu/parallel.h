// Torch's thread pool, for kernel files, which do without torch's headers.
#pragma once

#include <cstdint>

namespace torch_ext::cpu {

// How many threads are worth starting for `work`, if each should get at least `grain` of it.
int threads_for(int64_t work, int64_t grain);

void run_on_threads(int threads, void (*task)(const void* context, int thread),
                    const void* context);

// Calls task(0) to task(threads - 1), perhaps one after another, and rethrows what they throw.
template <typename Task>
void run_on_threads(int threads, const Task& task) {
  if (threads == 1) return task(0);
  run_on_threads(
      threads,
      [](const void* context, int thread) { (*static_cast<const Task*>(context))(thread); }, &task);
}

}  // namespace torch_ext::cpu
