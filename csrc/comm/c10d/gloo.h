// Gloo as the network between hosts.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/transport/network.h"

namespace torch_ext::comm {

// `gloo` is a ProcessGroupGloo of the same ranks, which nothing else uses.
std::unique_ptr<Network> gloo_network(c10::intrusive_ptr<c10d::Backend> gloo);

}  // namespace torch_ext::comm
