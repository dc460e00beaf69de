#include "comm/engine/thread_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "comm/shm/fork.h"

namespace torch_ext::comm {
namespace {

constexpr std::chrono::seconds kMaxIdleTime{1};

struct ThreadPool {
  void serve() {
    std::unique_lock lock(mutex);
    while (task_added.wait_for(lock, kMaxIdleTime, [&] { return !tasks.empty(); })) {
      std::function<void()> task = std::move(tasks.front());
      tasks.pop_front();
      --idle_threads;
      lock.unlock();
      std::exchange(task, nullptr)();
      lock.lock();
      ++idle_threads;
    }
    --idle_threads;
  }

  std::mutex mutex;
  std::condition_variable task_added;
  std::deque<std::function<void()>> tasks;
  size_t idle_threads = 0;
};

}  // namespace

void run_in_background(std::function<void()> task) {
  ThreadPool& pool = per_process<ThreadPool>();
  {
    const std::lock_guard lock(pool.mutex);
    if (pool.idle_threads == pool.tasks.size()) {
      std::thread(&ThreadPool::serve, &pool).detach();
      ++pool.idle_threads;
    }
    pool.tasks.push_back(std::move(task));
  }
  pool.task_added.notify_one();
}

}  // namespace torch_ext::comm
