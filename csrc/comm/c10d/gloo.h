// All that goes through Gloo: the core's network, send and receive, and sparse all-reduce.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "comm/engine/communicator.h"

namespace torch_ext::comm {

std::unique_ptr<Network> gloo_network(c10::intrusive_ptr<c10d::Backend> gloo);

// These need a communicator whose network is from gloo_network.

// `type` is SEND, RECV or RECVANYSOURCE.
c10::intrusive_ptr<c10d::Work> start_point_to_point(const std::shared_ptr<Communicator>& owner,
                                                    c10d::OpType type, const at::Tensor& tensor,
                                                    int peer, int tag, Timeout timeout);

void sparse_all_reduce(Peers& peers, const Call& call, const at::Tensor& tensor);

}  // namespace torch_ext::comm
