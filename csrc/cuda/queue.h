// A Queue is all that a launch needs from torch, without torch's headers: a stream, scratch memory
// and a description of the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/tuning.h"

namespace torch_ext::gpu {

struct Grid {
  uint32_t blocks;
  int threads;
  int shared_bytes;
};

struct Hardware {
  Tuning tuning;
  int multiprocessors;
  int max_blocks = 1 << 23;  // Per launch. AMD's GPUs count a launch's threads in 32 bits.
};

class Queue {
 public:
  virtual const Hardware& hardware() const = 0;
  virtual void* stream() const = 0;

  // Memory for the kernels launched next, aligned to 16 bytes. A queue holds one allocation, so
  // call allocate() or scratch() at most once.
  virtual void* allocate(size_t bytes) = 0;
  // The same, zeroed.
  void* scratch(size_t bytes);

  virtual void check_launch() const = 0;

 protected:
  ~Queue() = default;
};

}  // namespace torch_ext::gpu
