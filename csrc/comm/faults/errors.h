#pragma once

#include <stdexcept>

namespace torch_ext::comm {

// The group is broken, for the reason given, and takes no more work.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace torch_ext::comm
