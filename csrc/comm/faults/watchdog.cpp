#include "comm/faults/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "comm/shm/fork.h"

namespace torch_ext::comm {

std::shared_ptr<Watchdog> Watchdog::get() {
  // Each client holds a robust mutex on this thread, and the kernel marks only 2048 of those.
  constexpr int kMaxClients = 2000;
  struct Current {
    std::mutex mutex;
    std::weak_ptr<Watchdog> watchdog;
  };
  Current& current = per_process<Current>();
  const std::lock_guard lock(current.mutex);
  auto watchdog = current.watchdog.lock();
  if (!watchdog || watchdog.use_count() > kMaxClients) {
    current.watchdog = watchdog = std::make_shared<Watchdog>();
  }
  return watchdog;
}

Watchdog::Watchdog() : wake_descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (wake_descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
  thread_ = std::thread([this] { run(); });
}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(wake_descriptor_, 1);
  thread_.join();
  close(wake_descriptor_);
}

void Watchdog::request(std::vector<Client*>& requests, Client& client) {
  std::unique_lock lock(mutex_);
  requests.push_back(&client);
  eventfd_write(wake_descriptor_, 1);
  served_.wait(lock, [&] { return std::ranges::count(requests, &client) == 0; });
}

void Watchdog::run() {
  std::vector<Client*> clients;
  std::vector<int> sockets;
  std::vector<pollfd> watched;
  for (auto next_poll = Clock::now() + kPollInterval;;) {
    {
      const std::lock_guard lock(mutex_);
      if (stopping_) return;
      for (Client* client : attaching_) clients.emplace_back(client)->on_attach();
      for (Client* client : detaching_) {
        client->on_detach();
        std::erase(clients, client);
      }
      attaching_.clear();
      detaching_.clear();
    }
    served_.notify_all();

    sockets.assign(1, wake_descriptor_);
    for (Client* client : clients) client->list_sockets(sockets);
    watched.clear();
    for (int socket : sockets) watched.push_back({socket, POLLIN, 0});
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_poll - Clock::now());
    const int ready = poll(watched.data(), watched.size(), std::max<int>(left.count(), 0));

    const bool woken = watched[0].revents != 0;
    if (eventfd_t count; woken) eventfd_read(wake_descriptor_, &count);
    if (ready > woken) std::ranges::for_each(clients, &Client::on_readable);
    if (Clock::now() < next_poll) continue;
    std::ranges::for_each(clients, &Client::on_poll);
    next_poll = Clock::now() + kPollInterval;
  }
}

}  // namespace torch_ext::comm
