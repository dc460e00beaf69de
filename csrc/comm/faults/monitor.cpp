#include "comm/faults/monitor.h"

#include <cerrno>
#include <utility>

namespace torch_ext::comm {
namespace {

constexpr Notice kHeartbeat{0, "", Notice::Kind::Heartbeat};
constexpr Notice kCleanExit{0, "", Notice::Kind::CleanExit};

// Lists a transfer, for as long as it is waited on, where another thread can find it and wake it.
bool wait_listed(Transfer& transfer, std::list<Transfer*>& list,
                 std::unique_lock<std::mutex>& lock) {
  struct Entry {
    std::list<Transfer*>& list;
    std::list<Transfer*>::iterator position;
    std::unique_lock<std::mutex>& lock;
    ~Entry() {
      lock.lock();
      list.erase(position);
    }
  } entry{list, list.insert(list.end(), &transfer), lock};
  lock.unlock();
  return transfer.wait();
}

}  // namespace

Monitor::Monitor(const Members& members, const HostMemory& memory, std::unique_ptr<Network> ring)
    : members_(members),
      memory_(memory),
      control_(memory.control(members.local_rank())),
      ring_(std::move(ring)) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&control_.liveness_lock, &attributes);
  pthread_mutexattr_destroy(&attributes);

  for (int rank : members.host_ranks()) host_heartbeats_.push_back({rank});
  const int hosts = members.hosts().size();
  for (int host = 0; ring_ && host < hosts; ++host) {
    const bool adjacent =
        (host + 1) % hosts == members.host() || (members.host() + 1) % hosts == host;
    if (adjacent) links_.push_back({host, {members.hosts()[host][0]}});
  }

  std::unique_lock lock(mutex_);
  watchdog_ = std::thread([this] { watch(); });
  changed_.wait(lock, [&] { return control_.state.load() != ControlBlock::State::Starting; });
  for (Link& link : links_) link.listener = std::thread([this, &link] { listen(link); });
}

Monitor::~Monitor() {
  read_notices();  // A leader's last chance to pass them on.
  announce_clean_exit();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    for (Transfer* transfer : listening_) transfer->wake();
  }
  changed_.notify_all();
  watchdog_.join();
  for (Link& link : links_) link.listener.join();
}

std::string Monitor::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

void Monitor::record_failure(uint64_t from, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  // No rank anywhere can have finished a collective that this host has not announced.
  if (ring_) from = std::min(from, announced_.load() + 1);
  if (fails(from)) return;
  cause_ = cause;
  first_failed_.store(from);

  const uint32_t count = control_.notice_count.load();
  if (count == ControlBlock::kNotices) return;
  Notice& notice = control_.notices[count];
  notice.from = from;
  cause.copy(notice.cause, sizeof(notice.cause) - 1);
  control_.notice_count.store(count + 1);
  for (const Link& link : links_) send(link, notice, forwarded_);
}

void Monitor::send(const Link& link, const Notice& notice,
                   std::list<std::unique_ptr<Transfer>>& kept) {
  try {
    kept.push_back(ring_->send(link.host, 0, &notice, sizeof(notice)));
  } catch (const ConnectionLost&) {
    // The listener reports that, and the hosts beyond that one hear from their other side.
  }
}

void Monitor::spread(Notice::Kind kind, uint64_t value) {
  Counter& known = kind == Notice::Kind::DeadRank ? control_.dead_rank : control_.overdue;
  if (value <= known.load()) return;
  const std::lock_guard lock(mutex_);
  if (value <= known.load()) return;
  known.store(value);
  spread_.push_back({value, "", kind});
  for (const Link& link : links_) send(link, spread_.back(), forwarded_);
}

void Monitor::announce_clean_exit() {
  if (control_.leaving.exchange(true)) return;
  std::list<std::unique_ptr<Transfer>> sends;
  for (const Link& link : links_) send(link, kCleanExit, sends);
  for (const auto& sent : sends) {
    try {
      for (int ticks = 0; ticks < 4 && !wait_one_interval(*sent);) ++ticks;
    } catch (const ConnectionLost&) {
      // That leader went first.
    }
  }
  const std::lock_guard lock(mutex_);
  forwarded_.splice(forwarded_.end(), sends);
}

int Monitor::missed_rank() const {
  if (const uint64_t dead_rank = control_.dead_rank.load()) return dead_rank - 1;
  std::vector<int> gone;
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    if (memory_.control(local_rank).state.load() >= ControlBlock::State::Left) {
      gone.push_back(members_.host_ranks()[local_rank]);
    }
  }
  const std::lock_guard lock(mutex_);
  for (const Link& link : links_) {
    if (link.gone) gone.push_back(link.liveness.rank);
  }
  return !gone.empty() && std::ssize(gone) == members_.size() - 1 ? gone.front() : -1;
}

int Monitor::silent_rank(Clock::duration silence) const {
  const std::lock_guard lock(mutex_);
  const auto since = Clock::now() - silence;
  for (const Liveness& liveness : host_heartbeats_) {
    if (liveness.heard < since && liveness.rank != members_.rank()) return liveness.rank;
  }
  for (const Link& link : links_) {
    if (link.liveness.heard < since) return link.liveness.rank;
  }
  return -1;
}

void Monitor::read_notices() {
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    const ControlBlock& control = memory_.control(local_rank);
    if (const uint32_t count = control.notice_count.load()) {
      const Notice& notice = control.notices[count - 1];
      if (!fails(notice.from)) record_failure(notice.from, notice.cause);
    }
    spread(Notice::Kind::DeadRank, control.dead_rank.load());
    spread(Notice::Kind::Timeout, control.overdue.load());
  }
}

bool Monitor::wait_one_interval(Transfer& transfer) {
  std::unique_lock lock(mutex_);
  return wait_listed(transfer, awaited_, lock);
}

void Monitor::watch() {
  pthread_mutex_lock(&control_.liveness_lock);
  std::unique_lock lock(mutex_);
  control_.state.store(ControlBlock::State::Running);
  changed_.notify_all();
  while (!changed_.wait_for(lock, kPollInterval, [&] { return closing_; })) {
    lock.unlock();
    read_notices();
    for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
      if (local_rank != members_.local_rank()) check_liveness(local_rank);
    }
    lock.lock();
    exchange_heartbeats();
    for (Transfer* transfer : awaited_) transfer->wake();
  }
  control_.state.store(ControlBlock::State::Left);
  lock.unlock();
  pthread_mutex_unlock(&control_.liveness_lock);
}

void Monitor::check_liveness(int local_rank) {
  ControlBlock& control = memory_.control(local_rank);
  if (control.state.load() == ControlBlock::State::Running) {
    const int status = pthread_mutex_trylock(&control.liveness_lock);
    if (status == EOWNERDEAD) control.state.store(ControlBlock::State::Dead);
    if (status == EOWNERDEAD || status == 0) pthread_mutex_unlock(&control.liveness_lock);
  }
  const ControlBlock::State state = control.state.load();
  if (state == ControlBlock::State::Dead && !control.leaving.load())
    report_death(members_.host_ranks()[local_rank]);
  if (state < ControlBlock::State::Left || fails(control.finished.load() + 1)) return;
  read_notices();  // If it gave a reason before it went, that is the better one.
  record_failure(
      control.finished.load() + 1,
      members_.name(members_.host_ranks()[local_rank]) +
          (state == ControlBlock::State::Left ? " has left the group" : " has died or exited"));
}

void Monitor::exchange_heartbeats() {
  control_.heartbeat.fetch_add(1, std::memory_order_relaxed);
  for (int local_rank = 0; local_rank < members_.local_size(); ++local_rank) {
    const uint64_t heartbeat =
        memory_.control(local_rank).heartbeat.load(std::memory_order_relaxed);
    if (heartbeat != host_heartbeats_[local_rank].heartbeat)
      host_heartbeats_[local_rank] = {host_heartbeats_[local_rank].rank, heartbeat};
  }
  for (Link& link : links_) {
    if (std::exchange(link.heartbeat_due, false)) send(link, kHeartbeat, link.heartbeats);
    // All but the last two have been answered.
    if (link.heartbeats.size() > 2) link.heartbeats.pop_front();
  }
}

void Monitor::listen(Link& link) {
  try {
    for (Notice notice;;) {
      const auto transfer = ring_->receive(link.host, 0, &notice, sizeof(notice));
      {
        std::unique_lock lock(mutex_);
        if (closing_ || !wait_listed(*transfer, listening_, lock)) return;
        link.liveness.heard = Clock::now();
        link.heartbeat_due |= notice.kind == Notice::Kind::Heartbeat;
        link.leaving |= notice.kind == Notice::Kind::CleanExit;
      }
      if (notice.kind == Notice::Kind::Failure) record_failure(notice.from, notice.cause);
      if (notice.kind >= Notice::Kind::DeadRank) spread(notice.kind, notice.from);
    }
  } catch (const ConnectionLost&) {
    // Its host_ranks know better how far it got, but they may be gone too.
    record_failure(announced_.load() + 1,
                   members_.name(link.liveness.rank) + " has died or exited");
    if (!link.leaving) report_death(link.liveness.rank);
    const std::lock_guard lock(mutex_);
    link.gone = true;
  }
}

}  // namespace torch_ext::comm
