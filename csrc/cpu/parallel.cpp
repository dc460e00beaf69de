#include "cpu/parallel.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cfenv>

namespace torch_ext::cpu {
namespace {

// torch.set_flush_denormal reaches only the thread that calls it. Unless the pool's threads borrow
// that setting, a result's bits would depend on which of them computed it.
class BorrowedFloatSettings {
 public:
  explicit BorrowedFloatSettings(const std::fenv_t& settings) {
    std::fegetenv(&own_);
    std::fesetenv(&settings);
  }
  ~BorrowedFloatSettings() { std::fesetenv(&own_); }

 private:
  std::fenv_t own_;
};

}  // namespace

int threads_for(int64_t work, int64_t grain) {
  if (work < 2 * grain || at::in_parallel_region()) return 1;
  return static_cast<int>(std::min<int64_t>(work / grain, at::get_num_threads()));
}

void run_on_threads(int threads, void (*task)(const void*, int), const void* context) {
  std::fenv_t settings;
  std::fegetenv(&settings);
  at::parallel_for(0, threads, 1, [&](int64_t begin, int64_t end) {
    const BorrowedFloatSettings borrowed(settings);
    for (int64_t thread = begin; thread < end; ++thread) task(context, static_cast<int>(thread));
  });
}

}  // namespace torch_ext::cpu
