// The c10d::Backend named "torch_ext".
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "comm/engine/communicator.h"

namespace c10d {
class ProcessGroup;
}

namespace torch_ext::comm {

constexpr const char* kBackendName = "torch_ext";

using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

struct BackendSettings {
  Timeout timeout;
  bool recorded;  // Whether torch's flight recorder follows the group's calls.

  // Creates the backend of a subgroup, given this rank's number in it and its global ranks.
  std::function<BackendPointer(c10::intrusive_ptr<c10d::Store>, int, std::vector<int>, Timeout)>
      create_subgroup;
};

// Fills in the config's kernel, names and interrupt check.
BackendPointer make_backend(Communicator::Config config, BackendSettings settings);

// The group's backend for CPU tensors, if it is this one, and otherwise null.
BackendPointer our_backend(c10d::ProcessGroup& group);

// Makes torch pass lazily conjugated or negated outputs to this backend, which refuses them, and
// not copies whose results would be lost. See math_bits.cpp.
void guard_lazy_outputs();

}  // namespace torch_ext::comm
