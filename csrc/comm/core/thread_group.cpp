#include "comm/core/thread_group.h"

#include <sys/mman.h>
#include <unistd.h>

#include <numeric>

#include "comm/core/memory_network.h"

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
    const std::vector<std::vector<int>>& hosts, std::vector<Repertoire> repertoires,
    cpu::BatchKernel* kernel, Vocabulary vocabulary) {
  int64_t staging_bytes = 0;
  for (const Repertoire& repertoire : repertoires) {
    staging_bytes = std::max(staging_bytes, repertoire.staging_bytes());
  }
  std::vector<std::shared_ptr<const HostMemory>> memories;
  std::vector<std::unique_ptr<SharedFile>> heaps;
  for (const std::vector<int>& host : hosts) {
    std::vector<int> seats(host.size());
    std::iota(seats.begin(), seats.end(), 0);
    memories.push_back(
        std::make_shared<HostMemory>(*new_file(), host.size(), seats, staging_bytes));
    heaps.push_back(new_file());
  }
  auto network = connect_in_memory(repertoires.size());
  auto ring = connect_in_memory(hosts.size());
  std::vector<std::unique_ptr<Communicator>> communicators;
  for (size_t rank = 0; rank < repertoires.size(); ++rank) {
    const Members members(rank, hosts);
    const int host = members.host();
    const bool on_ring = hosts.size() > 1 && members.seat() == 0;
    communicators.push_back(std::make_unique<Communicator>(Communicator::Parts{
        members, std::move(repertoires[rank]), memories[host], heaps[host]->descriptor(),
        std::move(network[rank]), on_ring ? std::move(ring[host]) : nullptr, kernel, vocabulary,
        [] { return false; }}));
  }
  return communicators;
}

}  // namespace torch_ext::comm
