#include "comm/core/monitor.h"

#include <cerrno>

namespace torch_ext::comm {
namespace {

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
      desk_(memory.desk(members.seat())),
      ring_(std::move(ring)) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  pthread_mutex_init(&desk_.presence, &attributes);
  pthread_mutexattr_destroy(&attributes);

  std::unique_lock lock(mutex_);
  patroller_ = std::thread([this] { patrol(); });
  changed_.wait(lock, [&] { return desk_.state.load() != Desk::State::Arriving; });
  for (int host : adjacent_hosts()) listeners_.emplace_back([this, host] { listen(host); });
}

Monitor::~Monitor() {
  read_notices();  // A leader's last chance to pass them on.
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    for (Transfer* transfer : listening_) transfer->wake();
  }
  changed_.notify_all();
  patroller_.join();
  for (std::thread& listener : listeners_) listener.join();
}

std::string Monitor::cause() const {
  const std::lock_guard lock(mutex_);
  return cause_;
}

void Monitor::learn(uint64_t from, const std::string& cause) {
  const std::lock_guard lock(mutex_);
  // No rank anywhere can have finished a collective that this host has not announced.
  if (ring_) from = std::min(from, announced_.load() + 1);
  if (dooms(from)) return;
  cause_ = cause;
  doomed_from_.store(from);

  const uint32_t count = desk_.notice_count.load();
  if (count == Desk::kNotices) return;
  Notice& notice = desk_.notices[count];
  notice.from = from;
  cause.copy(notice.cause, sizeof(notice.cause) - 1);
  desk_.notice_count.store(count + 1);
  for (int host : adjacent_hosts()) {
    try {
      forwarded_.push_back(ring_->send(host, 0, &notice, sizeof(notice)));
    } catch (const ConnectionLost&) {
      // The notice reaches the hosts beyond that one from the other side.
    }
  }
}

void Monitor::read_notices() {
  for (int seat = 0; seat < members_.seats(); ++seat) {
    const Desk& desk = memory_.desk(seat);
    if (const uint32_t count = desk.notice_count.load()) {
      const Notice& notice = desk.notices[count - 1];
      if (!dooms(notice.from)) learn(notice.from, notice.cause);
    }
  }
}

bool Monitor::wait_a_tick(Transfer& transfer) {
  std::unique_lock lock(mutex_);
  return wait_listed(transfer, awaited_, lock);
}

void Monitor::patrol() {
  pthread_mutex_lock(&desk_.presence);
  std::unique_lock lock(mutex_);
  desk_.state.store(Desk::State::Present);
  changed_.notify_all();
  while (!changed_.wait_for(lock, kTick, [&] { return closing_; })) {
    lock.unlock();
    read_notices();
    for (int seat = 0; seat < members_.seats(); ++seat) {
      if (seat != members_.seat()) check_presence(seat);
    }
    lock.lock();
    for (Transfer* transfer : awaited_) transfer->wake();
  }
  desk_.state.store(Desk::State::Left);
  lock.unlock();
  pthread_mutex_unlock(&desk_.presence);
}

void Monitor::check_presence(int seat) {
  Desk& desk = memory_.desk(seat);
  if (desk.state.load() == Desk::State::Present) {
    const int status = pthread_mutex_trylock(&desk.presence);
    if (status == EOWNERDEAD) desk.state.store(Desk::State::Dead);
    if (status == EOWNERDEAD || status == 0) pthread_mutex_unlock(&desk.presence);
  }
  const Desk::State state = desk.state.load();
  if (state < Desk::State::Left || dooms(desk.finished.load() + 1)) return;
  read_notices();  // If it gave a reason before it went, that is the better one.
  learn(desk.finished.load() + 1,
        members_.name(members_.neighbours()[seat]) +
            (state == Desk::State::Left ? " has left the group" : " has died or exited"));
}

void Monitor::listen(int host) {
  try {
    for (Notice notice;;) {
      const auto transfer = ring_->receive(host, 0, &notice, sizeof(notice));
      {
        std::unique_lock lock(mutex_);
        if (closing_ || !wait_listed(*transfer, listening_, lock)) return;
      }
      learn(notice.from, notice.cause);
    }
  } catch (const ConnectionLost&) {
    // Its neighbours know better how far it got, but they may be gone too.
    learn(announced_.load() + 1, members_.name(members_.hosts()[host][0]) + " has died or exited");
  }
}

std::vector<int> Monitor::adjacent_hosts() const {
  if (!ring_) return {};
  const int hosts = members_.hosts().size(), next = (members_.host() + 1) % hosts;
  if (hosts == 2) return {next};
  return {next, (members_.host() + hosts - 1) % hosts};
}

}  // namespace torch_ext::comm
