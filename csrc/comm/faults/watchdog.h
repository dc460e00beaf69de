// The thread that runs the fault monitors (monitor.h) of all the process's groups, so that neither
// threads nor wake-ups grow with the number of groups. It ends with the last group.
#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace torch_ext::comm {

using Clock = std::chrono::steady_clock;

// How often the watchdog polls each group, and how often a waiting thread looks for faults.
constexpr std::chrono::milliseconds kPollInterval{50};

class Watchdog {
 public:
  // The watchdog's thread calls these. None may block.
  class Client {
   public:
    virtual void on_attach() = 0;
    virtual void on_poll() = 0;                                // Every kPollInterval.
    virtual void list_sockets(std::vector<int>& sockets) = 0;  // Appends those to watch.
    virtual void on_readable() = 0;                            // One of those may be readable.
    virtual void on_detach() = 0;

   protected:
    ~Client() = default;
  };

  static std::shared_ptr<Watchdog> get();

  Watchdog();
  ~Watchdog();

  // These return once the thread has called on_attach or on_detach.
  void attach(Client& client) { request(attaching_, client); }
  void detach(Client& client) { request(detaching_, client); }

 private:
  void request(std::vector<Client*>& requests, Client& client);
  void run();

  const int wake_descriptor_;  // An eventfd.
  std::mutex mutex_;
  std::condition_variable served_;
  std::vector<Client*> attaching_, detaching_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace torch_ext::comm
