#include "thread_group.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "memory_network.h"

namespace torch_ext::comm {

std::vector<std::unique_ptr<Communicator>> connect_threads(
    const std::vector<std::vector<int>>& hosts, const std::vector<ScheduleTable>& tables,
    cpu::BatchKernel* kernel, CodeNames names) {
  // This leaves little for the ring buffers, so that short messages fill them.
  constexpr int64_t kStaging = (16 << 20) - kPageBytes;
  const size_t host_count = hosts.size();
  std::vector<int> descriptors;
  const auto new_file = [&] { return descriptors.emplace_back(memfd_create("soak", 0)); };

  std::vector<std::vector<RingLink>> rings(host_count);
  for (size_t host = 0; host < (host_count > 2 ? host_count : host_count - 1); ++host) {
    const size_t next = (host + 1) % host_count;
    int ends[2];
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
    descriptors.insert(descriptors.end(), ends, ends + 2);
    rings[host].push_back({hosts[next][0], ends[0]});
    rings[next].push_back({hosts[host][0], ends[1]});
  }

  auto network = connect_in_memory(tables.size());
  std::vector<std::unique_ptr<Communicator>> communicators(tables.size());
  for (size_t host = 0; host < host_count; ++host) {
    const int local_size = hosts[host].size(), heap_file = new_file();
    const auto memory = std::make_shared<HostMemory>(new_file(), local_size, kStaging);
    for (int local_rank = 0; local_rank < local_size; ++local_rank) {
      const int rank = hosts[host][local_rank];
      communicators[rank] = std::make_unique<Communicator>(Communicator::Config{
          Members(rank, hosts), std::make_shared<ScheduleTable>(tables[rank]), memory,
          std::make_shared<SharedHeap>(heap_file, INT64_MAX, local_size, local_rank),
          host_count > 1 ? std::move(network[rank]) : nullptr,
          local_rank == 0 ? rings[host] : std::vector<RingLink>(), kernel, names,
          [] { return false; }});
    }
  }
  for (int descriptor : descriptors) close(descriptor);
  return communicators;
}

}  // namespace torch_ext::comm
