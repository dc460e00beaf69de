#include "cpu/parallel.h"

#include <ATen/Parallel.h>
#include <pthread.h>

#include <algorithm>
#include <cfenv>
#include <fstream>
#include <sstream>
#include <string>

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

// Whether this process is a fork that has not called exec, by a flag that Linux gives in field 9 of
// its status line. Field 2 is a name in brackets, which may hold spaces.
bool started_as_fork() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string line, field;
  std::getline(std::ifstream("/proc/self/stat"), line);
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  for (int number = 3; number < 9; ++number) fields >> field;
  unsigned flags = 0;
  fields >> flags;
  return flags & kForkedWithoutExec;
}

// A forked child inherits OpenMP's record of the parent's threads but not the threads, and would
// wait for them for ever. Whether the parent had any cannot be told, so a child never uses them.
bool is_forked = [] {
  pthread_atfork(nullptr, nullptr, [] { is_forked = true; });
  return started_as_fork();
}();

}  // namespace

int threads_for(int64_t work, int64_t grain) {
  if (work < 2 * grain || is_forked || at::in_parallel_region()) return 1;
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
