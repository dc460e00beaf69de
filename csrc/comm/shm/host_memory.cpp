#include "comm/shm/host_memory.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace torch_ext::comm {
namespace {

static_assert(sizeof(ControlBlock::Slot<Header>) == 64, "a header should fit one cache line");

// The rings get half of what staging leaves of a rank's memory. The other half is for messages that
// are taken out of a ring before their receive is posted.
int64_t choose_ring_bytes(int local_size, int64_t staging_bytes) {
  constexpr int64_t kRankBytes = 16 << 20, kMinRingBytes = 1 << 10, kMaxRingBytes = 1 << 20;
  const int64_t share = (kRankBytes - staging_bytes) / 2 / std::max(local_size - 1, 1);
  return std::clamp(share / kMinRingBytes * kMinRingBytes, kMinRingBytes, kMaxRingBytes);
}

}  // namespace

void Doorbell::wake_sleepers() {
  rings.fetch_add(1);
  syscall(SYS_futex, &rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// No wake-up is lost: the waker stores the counter and loads `sleepers`, this does the opposite,
// and all four accesses are sequentially consistent, so at least one side sees the other.
void Doorbell::sleep(const Counter& counter, uint64_t value, std::chrono::nanoseconds limit) {
  sleepers.fetch_add(1);
  const uint32_t seen = rings.load();
  if (counter.load() < value) {
    const timespec timeout{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
    syscall(SYS_futex, &rings, FUTEX_WAIT, seen, &timeout, nullptr, 0);
  }
  sleepers.fetch_sub(1);
}

HostMemory::HostMemory(int descriptor, int local_size, int64_t staging_bytes)
    : file_(descriptor),
      local_size_(local_size),
      control_bytes_(round_up(local_size * (sizeof(ControlBlock) + local_size * sizeof(RingState)),
                              kPageBytes)),
      staging_bytes_(round_up(staging_bytes, kPageBytes)),
      ring_bytes_(choose_ring_bytes(local_size, staging_bytes_)),
      rank_bytes_(staging_bytes_ + round_up((local_size - 1) * ring_bytes_, kPageBytes)) {
  file_.commit(0, control_bytes_);
  mapping_ = map(file_, 0, control_bytes_ + local_size * rank_bytes_, Access::Group);
}

}  // namespace torch_ext::comm
