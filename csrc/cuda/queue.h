// Where a kernel is launched: all that it needs of torch, without torch's headers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tuning.h"

namespace torch_ext::gpu {

struct Grid {
  uint32_t blocks;
  int threads;
  int shared_bytes = 0;
};

// AMD's GPUs count a launch's threads in 32 bits, so more blocks than this take several launches.
constexpr int64_t kMaxBlocks = int64_t{1} << 23;

struct Hardware {
  Tuning tuning;
  int multiprocessors;
};

class Queue {
 public:
  virtual const Hardware& hardware() const = 0;
  virtual void* stream() const = 0;

  // Zeroed memory for the kernels launched next. At most one call; aligned to 16 bytes.
  virtual void* scratch(size_t bytes) = 0;

  virtual void check_launch() const = 0;

 protected:
  ~Queue() = default;
};

}  // namespace torch_ext::gpu
