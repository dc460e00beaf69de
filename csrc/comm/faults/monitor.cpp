#include "comm/faults/monitor.h"

#include <cerrno>
#include <utility>

namespace torch_ext::comm {

using State = ControlBlock::State;

Monitor::Monitor(const Members& members, const HostMemory& memory,
                 const std::vector<RingLink>& ring)
    : members_(members),
      memory_(memory),
      control_(memory.control(members.local_rank())),
      links_(ring.begin(), ring.end()) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&control_.liveness_lock, &attributes);
  pthread_mutexattr_destroy(&attributes);
  for (int rank : members.host_ranks()) host_heartbeats_.push_back({rank});
  watchdog_->attach(*this);
}

Monitor::~Monitor() {
  read_notices();  // A leader's last chance to pass them on.
  announce_clean_exit();
  watchdog_->detach(*this);
}

std::string Monitor::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

void Monitor::record_failure(uint64_t from, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  // No rank anywhere can have finished a collective that this host has not announced.
  if (!links_.empty()) from = std::min(from, announced_.load() + 1);
  if (fails(from)) return;
  cause_ = cause;
  first_failed_.store(from);

  const uint32_t count = control_.notice_count.load();
  if (count == ControlBlock::kNotices) return;
  FailureNotice& notice = control_.notices[count];
  notice.from = from;
  cause.copy(notice.cause, sizeof(notice.cause) - 1);
  control_.notice_count.store(count + 1);
  send_to_ring({Notice::Kind::Failure, 0, notice});
}

void Monitor::read_notices() {
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    const ControlBlock& other = memory_.control(local_rank);
    if (const uint32_t count = other.notice_count.load()) {
      const FailureNotice& notice = other.notices[count - 1];
      if (!fails(notice.from)) record_failure(notice.from, notice.cause);
    }
    spread(Notice::Kind::DeadRank, other.dead_rank.load());
    spread(Notice::Kind::Timeout, other.overdue.load());
  }
}

void Monitor::spread(Notice::Kind kind, uint64_t value) {
  Counter& known = kind == Notice::Kind::DeadRank ? control_.dead_rank : control_.overdue;
  if (value <= known.load()) return;
  const std::lock_guard lock(mutex_);
  if (value <= known.load()) return;
  known.store(value);
  send_to_ring({kind, value});
}

// With the mutex held.
void Monitor::send_to_ring(const Notice& notice) {
  for (const Link& link : links_) link.socket.send(&notice, sizeof(notice));
}

void Monitor::announce_clean_exit() {
  const std::lock_guard lock(mutex_);
  if (!control_.leaving.exchange(true)) send_to_ring({Notice::Kind::CleanExit});
}

int Monitor::silent_rank(Clock::duration silence) const {
  const std::lock_guard lock(mutex_);
  const auto since = Clock::now() - silence;
  for (const Heartbeat& heartbeat : host_heartbeats_) {
    if (heartbeat.heard < since && heartbeat.rank != members_.rank()) return heartbeat.rank;
  }
  for (const Link& link : links_) {
    if (link.heartbeat.heard < since) return link.heartbeat.rank;
  }
  return -1;
}

bool Monitor::wait_one_interval(Transfer& transfer) {
  // Shows the transfer to on_poll, which wakes it.
  struct Shown {
    Monitor& monitor;
    void set(Transfer* transfer) {
      const std::lock_guard lock(monitor.mutex_);
      monitor.awaited_ = transfer;
    }
    ~Shown() { set(nullptr); }
  } shown{*this};
  shown.set(&transfer);
  return transfer.wait();
}

void Monitor::on_attach() {
  pthread_mutex_trylock(&control_.liveness_lock);  // No rank tries it before the state says so.
  control_.state.store(State::Running);
}

void Monitor::on_detach() {
  control_.state.store(State::Left);
  pthread_mutex_unlock(&control_.liveness_lock);
}

void Monitor::on_poll() {
  read_notices();
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    if (local_rank != members_.local_rank()) check_liveness(local_rank);
  }
  const std::lock_guard lock(mutex_);
  exchange_heartbeats();
  if (awaited_) awaited_->wake();
}

void Monitor::check_liveness(int local_rank) {
  ControlBlock& other = memory_.control(local_rank);
  if (other.state.load() == State::Running) {
    const int status = pthread_mutex_trylock(&other.liveness_lock);
    if (status == EOWNERDEAD) other.state.store(State::Dead);
    if (status == EOWNERDEAD || status == 0) pthread_mutex_unlock(&other.liveness_lock);
  }
  const State state = other.state.load();
  const int rank = members_.host_ranks()[local_rank];
  if (state == State::Dead && !other.leaving.load()) report_death(rank);
  if (state < State::Left || fails(other.finished.load() + 1)) return;
  read_notices();  // If it gave a reason before it went, that is the better one.
  const char* what = state == State::Left ? " has left the group" : " has died or exited";
  record_failure(other.finished.load() + 1, members_.name(rank) + what);
}

void Monitor::exchange_heartbeats() {
  control_.heartbeat.fetch_add(1, std::memory_order_relaxed);
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    Heartbeat& last = host_heartbeats_[local_rank];
    const uint64_t count = memory_.control(local_rank).heartbeat.load(std::memory_order_relaxed);
    if (count != last.count) last = {last.rank, count};
  }
  static constexpr Notice kHeartbeat{Notice::Kind::Heartbeat, 0, {}};
  for (Link& link : links_) {
    if (std::exchange(link.heartbeat_due, false)) link.socket.send(&kHeartbeat, sizeof(Notice));
  }
}

void Monitor::list_sockets(std::vector<int>& sockets) {
  for (const Link& link : links_) {
    if (!link.closed) sockets.push_back(link.socket.descriptor());
  }
}

void Monitor::on_readable() {
  for (Link& link : links_) {
    if (link.closed) continue;
    Notice notice{};
    Socket::Status status;
    while ((status = link.socket.receive(&notice, sizeof(notice))) == Socket::Status::Received) {
      handle(link, notice);
    }
    if (status != Socket::Status::Closed) continue;
    link.closed = true;
    // The other ranks of its host know better how far it got, but they may be gone too.
    const int rank = link.heartbeat.rank;
    record_failure(announced_.load() + 1, members_.name(rank) + " has died or exited");
    if (!link.leaving) report_death(rank);
  }
}

void Monitor::handle(Link& link, const Notice& notice) {
  switch (notice.kind) {
    case Notice::Kind::Failure:
      record_failure(notice.failure.from, notice.failure.cause);
      break;
    case Notice::Kind::Heartbeat:
      link.heartbeat_due = true;
      break;
    case Notice::Kind::CleanExit:
      link.leaving = true;
      break;
    case Notice::Kind::DeadRank:
    case Notice::Kind::Timeout:
      spread(notice.kind, notice.value);
      break;
  }
  const std::lock_guard lock(mutex_);
  link.heartbeat.heard = Clock::now();
}

}  // namespace torch_ext::comm
