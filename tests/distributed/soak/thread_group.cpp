#include "thread_group.h"

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "memory_network.h"

namespace torch_ext::comm {
namespace {

std::unique_ptr<SharedFile> new_file() {
  const int descriptor = memfd_create("torch_ext", MFD_CLOEXEC);
  auto file = std::make_unique<SharedFile>(descriptor);
  close(descriptor);
  return file;
}

}  // namespace

std::vector<std::unique_ptr<Communicator>> connect_threads(
    const std::vector<std::vector<int>>& hosts, std::vector<ScheduleTable> tables,
    cpu::BatchKernel* kernel, CodeNames names) {
  int64_t staging_bytes = 0;
  for (const ScheduleTable& schedules : tables) {
    staging_bytes = std::max(staging_bytes, schedules.staging_bytes());
  }
  std::vector<std::shared_ptr<const HostMemory>> memories;
  std::vector<std::unique_ptr<SharedFile>> heaps;
  for (const std::vector<int>& host : hosts) {
    std::vector<int> local_size(host.size());
    std::iota(local_size.begin(), local_size.end(), 0);
    memories.push_back(
        std::make_shared<HostMemory>(*new_file(), host.size(), local_size, staging_bytes));
    heaps.push_back(new_file());
  }
  auto network = connect_in_memory(tables.size());
  auto ring = connect_in_memory(hosts.size());
  std::vector<std::unique_ptr<Communicator>> communicators;
  for (size_t rank = 0; rank < tables.size(); ++rank) {
    const Members members(rank, hosts);
    const int host = members.host();
    const bool on_ring = hosts.size() > 1 && members.local_rank() == 0;
    communicators.push_back(std::make_unique<Communicator>(Communicator::Config{
        members, std::move(tables[rank]), memories[host], heaps[host]->descriptor(),
        std::move(network[rank]), on_ring ? std::move(ring[host]) : nullptr, kernel, names,
        [] { return false; }}));
  }
  return communicators;
}

}  // namespace torch_ext::comm
