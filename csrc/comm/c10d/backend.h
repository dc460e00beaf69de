#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/engine/communicator.h"

namespace torch_ext::comm {

c10::intrusive_ptr<c10d::Backend> make_backend(Communicator::Config config, Timeout timeout);

}  // namespace torch_ext::comm
