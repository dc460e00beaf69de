#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/core/communicator.h"

namespace torch_ext::comm {

c10::intrusive_ptr<c10d::Backend> make_backend(Communicator::Parts parts, Timeout timeout);

}  // namespace torch_ext::comm
