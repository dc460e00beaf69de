#include "comm/core/shared_heap.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <string>

#include "comm/core/errors.h"

namespace torch_ext::comm {
namespace {

constexpr int64_t kRegionBytes = int64_t{1} << 44;

// Training asks for the same few sizes at every step, and fresh pages cost more than the reduction
// does. So freed extents are kept: twice the peak of what was live, within these bounds.
constexpr int64_t kMostSpareBytes = int64_t{1} << 30;
constexpr int64_t kLeastSpareBytes = 16 << 20;

}  // namespace

SharedHeap::SharedHeap(int descriptor, int seats, int own_seat)
    : file_(descriptor),
      origin_(own_seat * kRegionBytes),
      owner_(getpid()),
      views_(seats),
      gaps_{{0, kRegionBytes}} {}

std::unique_ptr<SharedHeap::Allocation> SharedHeap::allocate(int64_t bytes) {
  bytes = round_up(std::clamp<int64_t>(bytes, 1, kRegionBytes + 1), sysconf(_SC_PAGESIZE));
  const std::lock_guard lock(mutex_);
  Extent extent{0, bytes, nullptr};
  const auto spare = std::find_if(spares_.rbegin(), spares_.rend(), [&](const Extent& candidate) {
    return candidate.bytes >= bytes && candidate.bytes <= bytes + bytes / 8;
  });
  if (spare != spares_.rend()) {
    extent = std::move(*spare);
    spares_.erase(std::next(spare).base());
    spare_bytes_ -= extent.bytes;
  } else {
    extent.offset = reserve(bytes);
    try {
      file_.commit(origin_ + extent.offset, bytes);
      extent.mapping = map(file_, origin_ + extent.offset, bytes, Access::Tensor);
    } catch (const OutOfMemory&) {
      release(std::move(extent));
      trim_spares(0);
      throw;
    }
  }
  live_bytes_ += extent.bytes;
  peak_bytes_ = std::max(peak_bytes_, live_bytes_);
  return std::make_unique<Allocation>(shared_from_this(), std::move(extent));
}

const char* SharedHeap::view(int seat, int64_t offset, int64_t bytes) {
  Mapping& view = views_[seat];
  const size_t end = offset + bytes;
  if (!view || view.get_deleter().bytes < end) {
    view.reset();
    view = map(file_, seat * kRegionBytes, std::bit_ceil(end | kPageBytes), Access::Peer);
  }
  return view.get() + offset;
}

void SharedHeap::retire() {
  const std::lock_guard lock(mutex_);
  retired_ = true;
  views_.clear();
  trim_spares(0);
}

// The lowest gap that fits, which keeps the peers' views short.
int64_t SharedHeap::reserve(int64_t bytes) {
  for (const auto& gap : gaps_) {
    const auto [offset, length] = gap;
    if (length < bytes) continue;
    gaps_.erase(offset);
    if (length > bytes) gaps_[offset + bytes] = length - bytes;
    return offset;
  }
  throw OutOfMemory("a rank's shared tensors may take at most 16 TiB together");
}

void SharedHeap::take_back(Extent extent) {
  // A forked child shares the pages with its parent, so it may drop only its own mapping.
  if (getpid() != owner_) return;
  const std::lock_guard lock(mutex_);
  live_bytes_ -= extent.bytes;
  spare_bytes_ += extent.bytes;
  spares_.push_back(std::move(extent));
  trim_spares(retired_ ? 0 : std::clamp(2 * peak_bytes_, kLeastSpareBytes, kMostSpareBytes));
}

void SharedHeap::trim_spares(int64_t limit) {
  for (; spare_bytes_ > limit; spares_.pop_front()) {
    spare_bytes_ -= spares_.front().bytes;
    release(std::move(spares_.front()));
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
