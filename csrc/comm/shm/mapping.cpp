#include "comm/shm/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <system_error>

#include "comm/faults/errors.h"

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

// The kernel answers a commit that is too large with its out-of-memory killer, not with an error.
int64_t available_bytes() {
  constexpr int64_t kUnlimited = int64_t{1} << 50;
  const int64_t machine = 1024 * (read_figure("/proc/meminfo", "MemAvailable:", kUnlimited) +
                                  read_figure("/proc/meminfo", "SwapFree:", 0));
  // A container's limit, less what it cannot reclaim, in both versions of control groups.
  const auto headroom = [&](const std::string& prefix, const char* limit, const char* anonymous) {
    return read_figure(prefix + limit, "", kUnlimited) -
           read_figure(prefix + "stat", anonymous, 0) - read_figure(prefix + "stat", "shmem", 0);
  };
  return std::min({machine, headroom("/sys/fs/cgroup/memory.", "max", "anon"),
                   headroom("/sys/fs/cgroup/memory/memory.", "limit_in_bytes", "rss")});
}

}  // namespace

SharedFile::SharedFile(int descriptor) : descriptor_(fcntl(descriptor, F_DUPFD_CLOEXEC, 0)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "shared memory");
}

SharedFile::~SharedFile() { close(descriptor_); }

void SharedFile::commit(int64_t offset, int64_t bytes) const {
  if (const int64_t available = available_bytes(); bytes > available) {
    out_of_memory(bytes, "only " + std::to_string(available) + " are available");
  }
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
