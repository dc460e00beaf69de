// Runs a group's collectives one at a time, in the order of the calls. A thread of its own runs the
// asynchronous ones, but a caller that would only be waiting runs them itself, which saves two
// thread switches.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace torch_ext::comm {

class JobQueue {
 public:
  struct Job {
    std::function<void()> run;       // With the turn held. It does not throw.
    std::function<void()> complete;  // Afterwards, without the turn: it may start more jobs.
  };

  // The right to run a job.
  class RunLock {
   public:
    explicit RunLock(JobQueue* queue) : queue_(queue) {}
    RunLock(const RunLock&) = delete;
    ~RunLock();
    explicit operator bool() const { return queue_ != nullptr; }

   private:
    JobQueue* queue_;
  };

  static std::shared_ptr<JobQueue> start();

  // Succeeds if nothing is queued or running.
  RunLock try_lock();

  void push(Job job);

  // Returns done(), which a job must make true, after at most `limit` of idle waiting. With `help`,
  // the caller runs jobs in the meantime.
  bool wait(const std::function<bool()>& done, std::chrono::nanoseconds limit, bool help);

  // Waits, at most `limit`, until every job has run and completed, and returns whether they have.
  bool drain(std::chrono::nanoseconds limit);

  // Whether this thread holds the turn, as it does in a signal handler that interrupts a wait.
  bool held_by_this_thread();

  // Ends the thread once the queue is empty.
  void stop();

 private:
  bool idle() const { return jobs_.empty() && runner_ == std::thread::id(); }
  bool run_next(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable work_available_, progress_;
  std::deque<Job> jobs_;
  std::thread::id runner_;
  int incomplete_ = 0;
  bool stopping_ = false;
  std::thread worker_;
};

}  // namespace torch_ext::comm
