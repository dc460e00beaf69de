#include "comm/shm/shared_heap.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string>

namespace torch_ext::comm {
namespace {

constexpr int64_t kMaxRegionBytes = int64_t{1} << 44;

// Training asks for the same few sizes at every step, and fresh pages cost more than the reduction
// does. So freed extents are kept: twice the peak of what was live, within these bounds.
constexpr int64_t kMaxCachedBytes = int64_t{1} << 30;
constexpr int64_t kMinCachedBytes = 16 << 20;

// The process's live allocations. A shared mapping has no copy-on-write, so just before a fork each
// is copied to private memory, which the child then moves into its place.
class LiveAllocations {
 public:
  static LiveAllocations& get() {
    static LiveAllocations* live = [] {
      pthread_atfork([] { live->before_fork(); }, [] { live->after_fork(false); },
                     [] { live->after_fork(true); });
      return new LiveAllocations;
    }();
    return *live;
  }

  void add(char* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    entries_[data].bytes = bytes;
  }

  void remove(char* data) {
    const std::lock_guard lock(mutex_);
    entries_.erase(data);
  }

 private:
  struct Entry {
    size_t bytes;
    void* copy;
  };

  void before_fork() {
    mutex_.lock();
    for (auto& [data, entry] : entries_) {
      entry.copy = mmap(nullptr, entry.bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
      if (entry.copy != MAP_FAILED) std::memcpy(entry.copy, data, entry.bytes);
    }
  }

  void after_fork(bool in_child) {
    for (const auto& [data, entry] : entries_) {
      if (entry.copy == MAP_FAILED) continue;
      if (!in_child) munmap(entry.copy, entry.bytes);
      if (in_child)
        mremap(entry.copy, entry.bytes, entry.bytes, MREMAP_MAYMOVE | MREMAP_FIXED, data);
    }
    if (in_child) entries_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::map<char*, Entry> entries_;
};

}  // namespace

SharedHeap::Allocation::Allocation(std::shared_ptr<SharedHeap> heap, Extent extent)
    : heap_(std::move(heap)), extent_(std::move(extent)) {
  LiveAllocations::get().add(data(), extent_.bytes);
}

SharedHeap::Allocation::~Allocation() {
  LiveAllocations::get().remove(data());
  heap_->deallocate(std::move(extent_));
}

SharedHeap::SharedHeap(int descriptor, int64_t max_file_bytes, int local_size, int own_local_rank)
    : file_(descriptor),
      region_bytes_(
          std::min(kMaxRegionBytes, max_file_bytes / local_size / kPageBytes * kPageBytes)),
      origin_(own_local_rank * region_bytes_),
      owner_(getpid()),
      views_(local_size),
      gaps_{{0, region_bytes_}} {}

std::unique_ptr<SharedHeap::Allocation> SharedHeap::allocate(int64_t bytes) {
  bytes = round_up(std::clamp<int64_t>(bytes, 1, kMaxRegionBytes + 1), sysconf(_SC_PAGESIZE));
  const std::lock_guard lock(mutex_);
  Extent extent{0, bytes, nullptr};
  const auto cached = std::find_if(cached_.rbegin(), cached_.rend(), [&](const Extent& candidate) {
    return candidate.bytes >= bytes && candidate.bytes <= bytes + bytes / 8;
  });
  if (cached != cached_.rend()) {
    extent = std::move(*cached);
    cached_.erase(std::next(cached).base());
    cached_bytes_ -= extent.bytes;
  } else {
    extent.offset = reserve(bytes);
    try {
      file_.commit(origin_ + extent.offset, bytes);
      extent.mapping = map(file_, origin_ + extent.offset, bytes, Access::Tensor);
    } catch (const OutOfMemory&) {
      release(std::move(extent));
      trim_cache(0);
      throw;
    }
  }
  live_bytes_ += extent.bytes;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return std::make_unique<Allocation>(shared_from_this(), std::move(extent));
}

const char* SharedHeap::view(int local_rank, int64_t offset, int64_t bytes) {
  Mapping& view = views_[local_rank];
  const size_t end = offset + bytes;
  if (!view || view.get_deleter().bytes < end) {
    view.reset();
    view = map(file_, local_rank * region_bytes_, std::bit_ceil(end | kPageBytes), Access::Peer);
  }
  return view.get() + offset;
}

void SharedHeap::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  views_.clear();
  trim_cache(0);
}

// Takes the lowest gap that fits, which keeps the other ranks' mappings of this region short.
int64_t SharedHeap::reserve(int64_t bytes) {
  for (const auto& gap : gaps_) {
    const auto [offset, length] = gap;
    if (length < bytes) continue;
    gaps_.erase(offset);
    if (length > bytes) gaps_[offset + bytes] = length - bytes;
    return offset;
  }
  throw OutOfMemory("a rank's shared tensors may take at most " + std::to_string(region_bytes_) +
                    " bytes together" +
                    (region_bytes_ < kMaxRegionBytes ? "; raise `ulimit -f`" : ""));
}

void SharedHeap::deallocate(Extent extent) {
  // A forked child has a private copy, and must leave the parent's file alone.
  if (getpid() != owner_) return;
  const std::lock_guard lock(mutex_);
  live_bytes_ -= extent.bytes;
  cached_bytes_ += extent.bytes;
  cached_.push_back(std::move(extent));
  trim_cache(closed_ ? 0 : std::clamp(2 * peak_bytes_, kMinCachedBytes, kMaxCachedBytes));
}

void SharedHeap::trim_cache(int64_t limit) {
  for (; cached_bytes_ > limit; cached_.pop_front()) {
    cached_bytes_ -= cached_.front().bytes;
    release(std::move(cached_.front()));
  }
}

void SharedHeap::release(Extent extent) {
  file_.discard(origin_ + extent.offset, extent.bytes);
  const auto gap = gaps_.emplace(extent.offset, extent.bytes).first;
  const auto join_next = [&](auto first) {
    const auto next = std::next(first);
    if (next == gaps_.end() || first->first + first->second != next->first) return;
    first->second += next->second;
    gaps_.erase(next);
  };
  join_next(gap);
  if (gap != gaps_.begin()) join_next(std::prev(gap));
}

}  // namespace torch_ext::comm
