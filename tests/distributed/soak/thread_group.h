// A whole group in one process, for ranks that are threads.
#pragma once

#include "comm/engine/communicator.h"

namespace torch_ext::comm {

// Returns a communicator per rank, given its schedules. A host's ranks see its memory at
// one address, or ThreadSanitizer would not know that they share it.
std::vector<std::unique_ptr<Communicator>> connect_threads(
    const std::vector<std::vector<int>>& hosts, const std::vector<ScheduleTable>& tables,
    cpu::BatchKernel* kernel, CodeNames names);

}  // namespace torch_ext::comm
