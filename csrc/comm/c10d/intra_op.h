// Lets a large blocking collective use the calling thread's intra-op threads. An asynchronous one
// keeps to one thread, because the program is computing on the others.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "cpu/reduce.h"

namespace torch_ext::comm {

// This rank's share of the host's cores. By default torch gives every rank a thread for each core,
// which would oversubscribe the host when all ranks run a collective at once.
inline int cores_per_rank(int ranks_on_host) {
  static const int cores = sysconf(_SC_NPROCESSORS_ONLN);
  cpu_set_t allowed;
  const int own = sched_getaffinity(0, sizeof(allowed), &allowed) ? cores : CPU_COUNT(&allowed);
  return std::clamp(cores / ranks_on_host, 1, own);
}

// While it lives, this thread's collectives may use up to `max_threads`.
class IntraOpScope {
 public:
  explicit IntraOpScope(int max_threads) : outer_(std::exchange(max_threads_, max_threads)) {}
  IntraOpScope(const IntraOpScope&) = delete;
  ~IntraOpScope() { max_threads_ = outer_; }

  // A cpu::BatchKernel that uses as many threads as the calling thread's scope allows.
  static void run_batch(const cpu::ReduceTask* task, cpu::CopyTask* copies, int copy_count) {
    cpu::run_batch_on_threads(task, copies, copy_count, max_threads_);
  }

 private:
  static inline thread_local int max_threads_ = 1;
  const int outer_;
};

}  // namespace torch_ext::comm
