#include "comm/core/host_memory.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace torch_ext::comm {

static_assert(sizeof(Desk::Post<Header>) == 64, "a header should travel in one cache line");

void Desk::ring() {
  doorbell.fetch_add(1);
  syscall(SYS_futex, &doorbell, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// No wake-up is lost: publish() stores the counter and loads `sleepers`, this does the opposite,
// and all four accesses are sequentially consistent, so at least one side sees the other.
void Desk::sleep(const Counter& counter, uint64_t value, std::chrono::nanoseconds limit) {
  sleepers.fetch_add(1);
  const uint32_t rings = doorbell.load();
  if (counter.load() < value) {
    const timespec timeout{limit.count() / 1'000'000'000, limit.count() % 1'000'000'000};
    syscall(SYS_futex, &doorbell, FUTEX_WAIT, rings, &timeout, nullptr, 0);
  }
  sleepers.fetch_sub(1);
}

HostMemory::HostMemory(const SharedFile& file, int seats, const std::vector<int>& own_seats,
                       int64_t staging_bytes)
    : desk_bytes_(round_up(seats * sizeof(Desk), kPageBytes)),
      staging_bytes_(round_up(staging_bytes, kPageBytes)) {
  file.commit(0, desk_bytes_);
  for (int seat : own_seats) file.commit(desk_bytes_ + seat * staging_bytes_, staging_bytes_);
  mapping_ = map(file, 0, desk_bytes_ + seats * staging_bytes_, Access::Group);
}

}  // namespace torch_ext::comm
