// Launches a kernel on any number of blocks, in several launches if one cannot hold them all.
#pragma once

#include <algorithm>

#include "cuda/vendor.h"

namespace torch_ext::gpu {

// The kernel must take its block's number to be arguments.first_block + block_index().
template <typename Arguments>
void launch_blocks(void (*kernel)(Arguments), int64_t blocks, int threads, int shared_bytes,
                   Queue& queue, Arguments& arguments) {
  const int64_t most = queue.hardware().max_blocks;
  for (int64_t first = 0; first < blocks; first += most) {
    arguments.first_block = first;
    launch(kernel, {uint32_t(std::min(blocks - first, most)), threads, shared_bytes}, queue,
           arguments);
  }
}

}  // namespace torch_ext::gpu
