// The barrier at the start of every collective, across which the ranks compare their headers.
#pragma once

#include "comm/faults/peers.h"
#include "comm/schedule/header.h"

namespace torch_ext::comm {

// Publishes this rank's header to the other ranks of its host. It does not wait.
void post_header(Peers& peers, const Call& call, const Header& header);

// Waits for all ranks' headers. Returns the same summary on every rank. Afterwards, the headers of
// the host's ranks can be read.
Summary agree(Peers& peers, const Call& call);

inline const Header& posted_header(const Peers& peers, const Call& call, int local_rank) {
  return peers.memory().control(local_rank).headers[call.sequence % 2].content;
}

}  // namespace torch_ext::comm
