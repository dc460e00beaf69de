#include "comm/shm/host_memory.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace torch_ext::comm {

static_assert(sizeof(ControlBlock::Slot<Header>) == 64, "a header should travel in one cache line");

void ControlBlock::ring() {
  doorbell.fetch_add(1);
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// No wake-up is lost: publish() stores the counter and loads `sleepers`, this does the opposite,
// and all four accesses are sequentially consistent, so at least one side sees the other.
void ControlBlock::sleep(const Counter& counter, uint64_t value, std::chrono::nanoseconds limit) {
  sleepers.fetch_add(1);
  const uint32_t rings = doorbell.load();
  if (counter.load() < value) {
    const timespec timeout{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
    syscall(SYS_futex, &doorbell, FUTEX_WAIT, rings, &timeout, nullptr, 0);
  }
  sleepers.fetch_sub(1);
}

HostMemory::HostMemory(const SharedFile& file, int local_size,
                       const std::vector<int>& own_local_ranks, int64_t staging_bytes)
    : control_bytes_(round_up(local_size * sizeof(ControlBlock), kPageBytes)),
      staging_bytes_(round_up(staging_bytes, kPageBytes)) {
  file.commit(0, control_bytes_);
  for (int local_rank : own_local_ranks)
    file.commit(control_bytes_ + local_rank * staging_bytes_, staging_bytes_);
  mapping_ = map(file, 0, control_bytes_ + local_size * staging_bytes_, Access::Group);
}

}  // namespace torch_ext::comm
