// Memory for tensors that the host's other ranks read in place. It is one sparse file in which
// each rank has a region of its own, so allocating needs no word with the others.
#pragma once

#include <sys/types.h>

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "comm/core/mapping.h"

namespace torch_ext::comm {

// Allocations keep the heap alive, so they may outlive their group.
class SharedHeap : public std::enable_shared_from_this<SharedHeap> {
  struct Extent {
    int64_t offset, bytes;
    Mapping mapping;
  };

 public:
  class Allocation {
   public:
    Allocation(std::shared_ptr<SharedHeap> heap, Extent extent)
        : heap_(std::move(heap)), extent_(std::move(extent)) {}
    ~Allocation() { heap_->take_back(std::move(extent_)); }

    const SharedHeap* heap() const { return heap_.get(); }
    char* data() const { return extent_.mapping.get(); }
    int64_t offset() const { return extent_.offset; }

   private:
    std::shared_ptr<SharedHeap> heap_;
    Extent extent_;
  };

  SharedHeap(int descriptor, int seats, int own_seat);

  // Throws OutOfMemory.
  std::unique_ptr<Allocation> allocate(int64_t bytes);

  // Where another rank's allocation can be read, until the next call for that seat.
  const char* view(int seat, int64_t offset, int64_t bytes);

  // Gives up all but the live allocations.
  void retire();

 private:
  int64_t reserve(int64_t bytes);
  void take_back(Extent extent);
  void release(Extent extent);
  void trim_spares(int64_t limit);

  const SharedFile file_;
  const int64_t origin_;
  const pid_t owner_;
  std::vector<Mapping> views_;

  std::mutex mutex_;
  std::map<int64_t, int64_t> gaps_;  // Offset to length, of what is free in this rank's region.
  std::list<Extent> spares_;         // Freed but still mapped, oldest first.
  int64_t spare_bytes_ = 0, live_bytes_ = 0, peak_bytes_ = 0;
  bool retired_ = false;
};

}  // namespace torch_ext::comm
