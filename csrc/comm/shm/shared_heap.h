// Memory for tensors that the host's other ranks read in place. It is one sparse file in which
// each rank has a region of its own, so a rank allocates without consulting the others.
#pragma once

#include <sys/types.h>

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/shm/mapping.h"

namespace torch_ext::comm {

// Allocations keep the heap alive, so they may outlive their group. A forked child gets a private
// copy of each, as it does of any other tensor.
class SharedHeap : public std::enable_shared_from_this<SharedHeap> {
  struct Extent {
    int64_t offset, bytes;
    Mapping mapping;
  };

 public:
  class Allocation {
   public:
    Allocation(std::shared_ptr<SharedHeap> heap, Extent extent);
    ~Allocation();

    const SharedHeap* heap() const { return heap_.get(); }
    char* data() const { return extent_.mapping.get(); }
    int64_t offset() const { return extent_.offset; }

   private:
    std::shared_ptr<SharedHeap> heap_;
    Extent extent_;
  };

  // Every rank passes a descriptor of the same file, and the same limit on its size.
  SharedHeap(int descriptor, int64_t max_file_bytes, int local_size, int own_local_rank);

  // Throws OutOfMemory.
  std::unique_ptr<Allocation> allocate(int64_t bytes);

  // Maps another rank's allocation for reading. The pointer is valid until the next call for that
  // rank.
  const char* view(int local_rank, int64_t offset, int64_t bytes);

  // Releases the freed allocations that were kept for reuse, and unmaps the other ranks' regions.
  // Live allocations stay valid.
  void close();

 private:
  int64_t reserve(int64_t bytes);
  void deallocate(Extent extent);
  void release(Extent extent);
  void trim_cache(int64_t limit);

  const SharedFile file_;
  const int64_t region_bytes_, origin_;
  const pid_t owner_;
  std::vector<Mapping> views_;

  std::mutex mutex_;
  std::map<int64_t, int64_t> gaps_;  // The free ranges of this rank's region: offset to length.
  std::list<Extent> cached_;         // Freed but still mapped, oldest first.
  int64_t cached_bytes_ = 0, live_bytes_ = 0, peak_bytes_ = 0;
  bool closed_ = false;
};

}  // namespace torch_ext::comm
