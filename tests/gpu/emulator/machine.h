// A GPU on one host thread. Each of its threads is a fiber, which runs until it has to wait.
#pragma once

#include <random>
#include <set>
#include <string>

namespace torch_ext::gpu {

// Of blocks, and of a block's threads. No kernel counts on warps, so there are none here.
enum class Order { Seeded, Ascending, Descending };

struct Machine {
  std::mt19937_64 random;

  int resident_blocks = 4;
  bool starts_blocks_in_order = true;
  Order block_order = Order::Seeded, thread_order = Order::Seeded;

  int only_blocks = 0;  // If not zero, only so many of the first run; if negative, of the last.

  // A fault to plant, which shows that the tests would notice it. Spelled as in `barriers`.
  std::string removed_barrier;

  std::set<std::string> barriers;  // The file and line of each that a thread has reached.
  std::string failed_assertion;
};

extern Machine machine;

}  // namespace torch_ext::gpu
