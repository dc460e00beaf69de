#include "comm/shm/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <string>
#include <system_error>

namespace torch_ext::comm {
namespace {

[[noreturn]] void out_of_memory(int64_t bytes, const std::string& reason) {
  throw OutOfMemory("cannot get " + std::to_string(bytes) + " bytes of shared memory: " + reason);
}

// The number after `key` in a file of the kernel's.
int64_t read_figure(const std::string& path, const std::string& key, int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != key;) {
    if (!(file >> word)) return otherwise;
  }
  int64_t figure;
  return file >> figure ? figure : otherwise;
}

constexpr int64_t kUnlimited = int64_t{1} << 50;

// The least that the process's control group, or any above it, may still take: its limit, less
// what it cannot reclaim.
int64_t cgroup_headroom() {
  int64_t headroom = kUnlimited;
  std::ifstream groups("/proc/self/cgroup");
  // The lines are "0::/path" in version 2, and "N:controller,controller:/path" in version 1.
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    const bool v2 = controllers.empty();
    if (!v2 && controllers.find("memory") == std::string::npos) continue;
    // In a container the root may be the group itself, and the folders on its path not exist.
    for (path += "/"; !path.empty();) {
      path.resize(path.rfind('/'));
      const std::string prefix =
          (v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") + path + "/memory.";
      const int64_t limit = read_figure(prefix + (v2 ? "max" : "limit_in_bytes"), "", kUnlimited);
      if (limit >= kUnlimited) continue;
      const int64_t used = read_figure(prefix + "stat", v2 ? "anon" : "total_rss", 0) +
                           read_figure(prefix + "stat", v2 ? "shmem" : "total_shmem", 0);
      headroom = std::min(headroom, limit - used);
    }
  }
  return headroom;
}

// The kernel answers a commit that is too large with its out-of-memory killer, not with an error.
// Reading its figures takes longer than a small commit, so those are checked in bulk.
void require_available(int64_t bytes) {
  constexpr int64_t kCheckEveryBytes = 4 << 20;
  static std::atomic<int64_t> unchecked{0};
  if ((unchecked += bytes) < kCheckEveryBytes) return;
  const int64_t machine = 1024 * (read_figure("/proc/meminfo", "MemAvailable:", kUnlimited) +
                                  read_figure("/proc/meminfo", "SwapFree:", 0));
  const int64_t available = std::min(machine, cgroup_headroom());
  unchecked = 0;
  if (bytes > available)
    out_of_memory(bytes, "only " + std::to_string(available) + " are available");
}

}  // namespace

SharedFile::SharedFile(int descriptor) : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "shared memory");
}

SharedFile::~SharedFile() { close(descriptor_); }

void SharedFile::commit(int64_t offset, int64_t bytes) const {
  require_available(bytes);
  // A signal makes fallocate undo all its work, so under a profiler's timer signal one large call
  // would never finish.
  constexpr int64_t kPiece = 1 << 20;
  for (int64_t done = 0; done < bytes;) {
    const int64_t piece = std::min(kPiece, bytes - done);
    if (fallocate(descriptor_, 0, offset + done, piece) == 0) {
      done += piece;
    } else if (const int error = errno; error != EINTR) {
      out_of_memory(bytes, std::generic_category().message(error));
    }
  }
}

void SharedFile::discard(int64_t offset, int64_t bytes) const {
  fallocate(descriptor_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

void Unmap::operator()(char* data) const { munmap(data, bytes); }

Mapping map(const SharedFile& file, int64_t offset, size_t bytes, Access access) {
  const int protection = access == Access::Peer ? PROT_READ : PROT_READ | PROT_WRITE;
  const int flags = access == Access::Tensor ? MAP_SHARED | MAP_POPULATE : MAP_SHARED;
  void* data = mmap(nullptr, bytes, protection, flags, file.descriptor(), offset);
  if (data == MAP_FAILED) out_of_memory(bytes, std::generic_category().message(errno));
  if (access != Access::Tensor) madvise(data, bytes, MADV_DONTFORK);
  return Mapping(static_cast<char*>(data), Unmap{bytes});
}

}  // namespace torch_ext::comm
