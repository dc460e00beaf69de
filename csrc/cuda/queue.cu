// Scratch memory is zeroed by a kernel. On ROCm 7.0, a memset that a graph has captured leaves
// stale bytes when the graph is replayed.

#include "cuda/grid.h"

namespace torch_ext::gpu {
namespace {

using Vector = __uint128_t;

struct ZeroArguments {
  Vector* memory;
  int64_t count, first_block;
};

TORCH_EXT_KERNEL(kMaxThreads, 1)
void zero_kernel(const ZeroArguments arguments) {
  const int64_t i = (arguments.first_block + block_index()) * kMaxThreads + thread_index();
  if (i < arguments.count) arguments.memory[i] = 0;
}

}  // namespace

void* Queue::scratch(size_t bytes) {
  const int64_t count = (bytes + sizeof(Vector) - 1) / sizeof(Vector);
  ZeroArguments arguments{static_cast<Vector*>(allocate(count * sizeof(Vector))), count, 0};
  launch_blocks(zero_kernel, (count + kMaxThreads - 1) / kMaxThreads, kMaxThreads, 0, *this,
                arguments);
  return arguments.memory;
}

}  // namespace torch_ext::gpu
