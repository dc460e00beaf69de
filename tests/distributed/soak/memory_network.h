// A network between ranks that are threads of one process, with Gloo's rules. It lets
// ThreadSanitizer watch every byte.
#pragma once

#include <vector>

#include "comm/transport/network.h"

namespace torch_ext::comm {

// One end per rank. Destroying an end disconnects it.
std::vector<std::unique_ptr<Network>> connect_in_memory(int ranks);

}  // namespace torch_ext::comm
