// A GPU on one host thread. Each of its threads is a fiber, which runs until it has to wait.
#pragma once

#include <random>
#include <set>
#include <string>

namespace torch_ext::gpu {

// Of blocks, of a block's warps, and of a warp's lanes.
enum class Order { Seeded, Ascending, Descending };

struct Machine {
  std::mt19937_64 random;

  int warp_size = 32;
  int resident_blocks = 4;
  bool starts_blocks_in_order = true;
  Order block_order = Order::Seeded, thread_order = Order::Seeded;

  int only_blocks = 0;  // If not zero, only so many of the first run; if negative, of the last.

  // Faults to plant, which show that the tests would notice them.
  int assumed_warp_size = 0;    // What kernels are told, if not the truth.
  std::string removed_barrier;  // As it appears in `barriers`.

  std::set<std::string> barriers;  // The file and line of each that a thread has reached.
  std::string failed_assertion;
};

extern Machine machine;

}  // namespace torch_ext::gpu
