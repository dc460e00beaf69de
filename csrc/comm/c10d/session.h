// A group's life, from creation to destruction, and the way its collectives get run: at once on
// the calling thread where that keeps their order, and otherwise through the queue.
#pragma once

#include <ATen/record_function.h>

#include "comm/c10d/intra_op.h"
#include "comm/c10d/work.h"
#include "comm/shm/fork.h"

namespace torch_ext::comm {

class Session {
 public:
  // `recorded` says that torch's flight recorder follows the group's calls through their Works.
  Session(Communicator::Config config, bool recorded);
  ~Session();

  // Raises if the group is destroyed, or belongs to the process that this one was forked from.
  std::shared_ptr<Communicator> communicator(const char* name) const;

  // Runs or queues `body`, which performs one collective on `communicator`. A blocking call returns
  // null, as NCCL's do, unless torch needs its Work: making a Work and waiting on it from Python
  // would take longer than a small collective does.
  template <typename Body>
  WorkPointer submit(const CallInfo& call, bool async,
                     const std::shared_ptr<Communicator>& communicator, Body&& body) {
    if (!async) {
      if (const auto lock = queue_->try_lock()) {
        RECORD_USER_SCOPE(call.profiler_title());
        const IntraOpScope threads(max_threads_);
        reporting_failure(call.name, body);
        return blocking_result(call);
      }
    }
    return enqueue(call, async, communicator, std::forward<Body>(body));
  }

  // Queues a placeholder for a collective whose arguments this rank refused, and does not wait. If
  // every rank refused, the group goes on; if not, the others raise, and none pairs with the wrong
  // call.
  void skip_collective(const std::shared_ptr<Communicator>& communicator, Timeout timeout);

  // Lets pending work finish, and frees everything.
  void close();
  void abort();

  bool forked() const { return process_identity() != process_; }

  // Lets the pending work of all groups finish. It is for the interpreter's exit, after which no
  // thread may complete a future or free a tensor. `failed` says that an uncaught exception is
  // ending the program.
  static void drain_all(bool failed);

 private:
  WorkPointer blocking_result(const CallInfo& call) const;
  WorkPointer enqueue(const CallInfo& call, bool async,
                      const std::shared_ptr<Communicator>& communicator,
                      std::function<void()> body);
  void close(Clock::duration limit);

  const void* const process_ = process_identity();
  const bool recorded_;
  const int max_threads_;
  mutable std::mutex mutex_;
  std::shared_ptr<Communicator> communicator_;
  const std::shared_ptr<JobQueue> queue_ = std::make_shared<JobQueue>();
};

}  // namespace torch_ext::comm
