#include "comm/core/monitor.h"

#include <cerrno>
#include <utility>

namespace torch_ext::comm {
namespace {

constexpr Notice kPulse{0, "", Notice::Kind::Pulse};
constexpr Notice kFarewell{0, "", Notice::Kind::Farewell};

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

  for (int rank : members.neighbours()) neighbours_.push_back({rank});
  const int hosts = members.hosts().size();
  for (int host = 0; ring_ && host < hosts; ++host) {
    const bool adjacent =
        (host + 1) % hosts == members.host() || (members.host() + 1) % hosts == host;
    if (adjacent) links_.push_back({host, {members.hosts()[host][0]}});
  }

  std::unique_lock lock(mutex_);
  patroller_ = std::thread([this] { patrol(); });
  changed_.wait(lock, [&] { return desk_.state.load() != Desk::State::Arriving; });
  for (Link& link : links_) link.listener = std::thread([this, &link] { listen(link); });
}

Monitor::~Monitor() {
  read_notices();  // A leader's last chance to pass them on.
  say_farewell();
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    for (Transfer* transfer : listening_) transfer->wake();
  }
  changed_.notify_all();
  patroller_.join();
  for (Link& link : links_) link.listener.join();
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
  Counter& known = kind == Notice::Kind::Casualty ? desk_.casualty : desk_.overdue;
  if (value <= known.load()) return;
  const std::lock_guard lock(mutex_);
  if (value <= known.load()) return;
  known.store(value);
  spread_.push_back({value, "", kind});
  for (const Link& link : links_) send(link, spread_.back(), forwarded_);
}

void Monitor::say_farewell() {
  if (desk_.leaving.exchange(true)) return;
  std::list<std::unique_ptr<Transfer>> farewells;
  for (const Link& link : links_) send(link, kFarewell, farewells);
  for (const auto& farewell : farewells) {
    try {
      for (int ticks = 0; ticks < 4 && !wait_a_tick(*farewell);) ++ticks;
    } catch (const ConnectionLost&) {
      // That leader went first.
    }
  }
  const std::lock_guard lock(mutex_);
  forwarded_.splice(forwarded_.end(), farewells);
}

int Monitor::missed_rank() const {
  if (const uint64_t casualty = desk_.casualty.load()) return casualty - 1;
  std::vector<int> gone;
  for (int seat = 0; seat < members_.seats(); ++seat) {
    if (memory_.desk(seat).state.load() >= Desk::State::Left) {
      gone.push_back(members_.neighbours()[seat]);
    }
  }
  const std::lock_guard lock(mutex_);
  for (const Link& link : links_) {
    if (link.gone) gone.push_back(link.vitals.rank);
  }
  return !gone.empty() && std::ssize(gone) == members_.size() - 1 ? gone.front() : -1;
}

int Monitor::silent_rank(Clock::duration silence) const {
  const std::lock_guard lock(mutex_);
  const auto since = Clock::now() - silence;
  for (const Vitals& vitals : neighbours_) {
    if (vitals.heard < since && vitals.rank != members_.rank()) return vitals.rank;
  }
  for (const Link& link : links_) {
    if (link.vitals.heard < since) return link.vitals.rank;
  }
  return -1;
}

void Monitor::read_notices() {
  for (int seat = 0; seat < members_.seats(); ++seat) {
    const Desk& desk = memory_.desk(seat);
    if (const uint32_t count = desk.notice_count.load()) {
      const Notice& notice = desk.notices[count - 1];
      if (!dooms(notice.from)) learn(notice.from, notice.cause);
    }
    spread(Notice::Kind::Casualty, desk.casualty.load());
    spread(Notice::Kind::Overdue, desk.overdue.load());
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
    take_pulses();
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
  if (state == Desk::State::Dead && !desk.leaving.load())
    report_casualty(members_.neighbours()[seat]);
  if (state < Desk::State::Left || dooms(desk.finished.load() + 1)) return;
  read_notices();  // If it gave a reason before it went, that is the better one.
  learn(desk.finished.load() + 1,
        members_.name(members_.neighbours()[seat]) +
            (state == Desk::State::Left ? " has left the group" : " has died or exited"));
}

void Monitor::take_pulses() {
  desk_.pulse.fetch_add(1, std::memory_order_relaxed);
  for (int seat = 0; seat < members_.seats(); ++seat) {
    const uint64_t pulse = memory_.desk(seat).pulse.load(std::memory_order_relaxed);
    if (pulse != neighbours_[seat].pulse) neighbours_[seat] = {neighbours_[seat].rank, pulse};
  }
  for (Link& link : links_) {
    if (std::exchange(link.owed_a_pulse, false)) send(link, kPulse, link.pulses);
    // All but the last two have been answered.
    if (link.pulses.size() > 2) link.pulses.pop_front();
  }
}

void Monitor::listen(Link& link) {
  try {
    for (Notice notice;;) {
      const auto transfer = ring_->receive(link.host, 0, &notice, sizeof(notice));
      {
        std::unique_lock lock(mutex_);
        if (closing_ || !wait_listed(*transfer, listening_, lock)) return;
        link.vitals.heard = Clock::now();
        link.owed_a_pulse |= notice.kind == Notice::Kind::Pulse;
        link.leaving |= notice.kind == Notice::Kind::Farewell;
      }
      if (notice.kind == Notice::Kind::Doom) learn(notice.from, notice.cause);
      if (notice.kind >= Notice::Kind::Casualty) spread(notice.kind, notice.from);
    }
  } catch (const ConnectionLost&) {
    // Its neighbours know better how far it got, but they may be gone too.
    learn(announced_.load() + 1, members_.name(link.vitals.rank) + " has died or exited");
    if (!link.leaving) report_casualty(link.vitals.rank);
    const std::lock_guard lock(mutex_);
    link.gone = true;
  }
}

}  // namespace torch_ext::comm
