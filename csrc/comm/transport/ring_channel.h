// A channel between two ranks of one host: a ring buffer in shared memory for each direction.
#pragma once

#include <memory>

#include "comm/shm/host_memory.h"
#include "comm/transport/channel.h"

namespace torch_ext::comm {

// `own` and `peer` are local ranks. The channel's first reserve() may throw OutOfMemory.
std::unique_ptr<Channel> ring_channel(const HostMemory& memory, int own, int peer);

}  // namespace torch_ext::comm
