#include "comm/c10d/work.h"

#include <ATen/record_function.h>

#include "comm/c10d/arguments.h"
#include "comm/shm/fork.h"

namespace torch_ext::comm {
namespace {

using c10::ivalue::Future;
using FuturePointer = c10::intrusive_ptr<Future>;

template <typename Body>
std::exception_ptr error_of(Body&& body) {
  try {
    body();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// How a call has ended, and its futures. Most calls never need those, so they are made on demand.
class Outcome {
 public:
  // Of the outputs, or of a c10d::WorkResult, which is what torch's flight recorder asks for.
  enum FutureKind { kOutputs, kStatus };

  explicit Outcome(at::ArrayRef<at::Tensor> outputs) : outputs_(outputs.vec()) {}

  const std::vector<at::Tensor>& outputs() const { return outputs_; }

  // Runs the futures' callbacks. Only the first call counts.
  void set(std::exception_ptr error) {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_set_, true)) return;
    error_ = std::move(error);
    setter_ = std::this_thread::get_id();
    const auto futures = futures_;
    lock.unlock();
    for (FutureKind kind : {kStatus, kOutputs}) {
      if (futures[kind]) complete(*futures[kind], kind);
    }
  }

  bool is_set() const {
    const std::lock_guard lock(mutex_);
    if (setter_ == std::this_thread::get_id()) return true;  // A callback may wait on its own call.
    return futures_[kOutputs] ? futures_[kOutputs]->completed() : is_set_;
  }

  FuturePointer future(FutureKind kind) {
    const std::lock_guard lock(mutex_);
    FuturePointer& future = futures_[kind];
    if (future) return future;
    future = kind == kOutputs ? c10::make_intrusive<Future>(c10::ListType::ofTensors())
                              : c10::make_intrusive<Future>(c10::AnyEnumType::get());
    if (is_set_) complete(*future, kind);
    return future;
  }

 private:
  void complete(Future& future, FutureKind kind) const {
    using c10d::WorkResult;
    if (kind == kStatus) {
      future.markCompleted(static_cast<int>(error_ ? WorkResult::COMM_ERROR : WorkResult::SUCCESS));
    } else {
      error_ ? future.setError(error_) : future.markCompleted(outputs_);
    }
  }

  const std::vector<at::Tensor> outputs_;
  mutable std::mutex mutex_;
  bool is_set_ = false;
  std::thread::id setter_;
  std::exception_ptr error_;
  std::array<FuturePointer, 2> futures_;
};

class BackendWork : public c10d::Work {
 public:
  BackendWork(const CallInfo& call, bool profiled, std::shared_ptr<Outcome> outcome)
      : Work(-1, call.type, profiled ? call.profiler_title().c_str() : nullptr,
             profiled ? std::optional(call.inputs.vec()) : std::nullopt),
        name_(call.name),
        outcome_(std::move(outcome)),
        sequence_number_(call.sequence_number),
        timeout_(call.timeout) {}

  void complete(std::exception_ptr error) {
    std::call_once(finished_, [&] { finish(error); });
    outcome_->set(error);
  }

  bool isCompleted() override { return outcome_->is_set(); }
  FuturePointer getFuture() override { return outcome_->future(Outcome::kOutputs); }
  FuturePointer getFutureResult() override { return outcome_->future(Outcome::kStatus); }
  std::vector<at::Tensor> result() override { return outcome_->outputs(); }
  uint64_t getSequencenumber() const override { return sequence_number_; }

  // These override methods that only recent releases of torch have.
  virtual bool hasFutureResult() const { return true; }
  virtual std::chrono::milliseconds getTimeout() const { return timeout_; }

 protected:
  bool forked() const { return process_identity() != process_; }

  // Reaching a wait's own limit leaves the call running, and the group usable.
  [[noreturn]] void raise_limit_reached(std::chrono::milliseconds limit) const {
    raise_backend_error(name_, "timed out after waiting " + std::to_string(limit.count()) + " ms");
  }

  const char* const name_;
  const std::shared_ptr<Outcome> outcome_;

 private:
  const uint64_t sequence_number_;
  const Timeout timeout_;
  const void* const process_ = process_identity();
  std::once_flag finished_;
};

class CollectiveWork : public BackendWork {
 public:
  CollectiveWork(const CallInfo& call, std::shared_ptr<JobQueue> queue,
                 std::weak_ptr<Communicator> owner)
      : BackendWork(call, at::hasCallbacks(), std::make_shared<Outcome>(call.outputs)),
        queue_(std::move(queue)),
        owner_(std::move(owner)) {}

  void run(const std::function<void()>& body) {
    error_ = error_of([&] {
      try {
        body();
      } catch (const Failure& failure) {
        raise_backend_error(name_, failure.what());
      }
    });
  }

  void complete() { BackendWork::complete(error_); }

  bool wait(std::chrono::milliseconds limit) override {
    const auto start = Clock::now();
    const bool limited = limit != kNoTimeout;
    const auto done = [&] { return isCompleted(); };
    while (!done()) {
      TORCH_CHECK(!forked(), name_, ": a forked child cannot wait on it");
      TORCH_CHECK(!queue_->held_by_this_thread(), name_, ": a signal handler cannot wait on it");
      const Clock::duration left =
          limited ? clamp_timeout(limit) - (Clock::now() - start) : kPollInterval;
      if (left.count() <= 0) raise_limit_reached(limit);
      if (queue_->wait(done, std::min<Clock::duration>(left, kPollInterval), !limited)) break;
      if (!interrupted()) continue;
      if (const auto owner = owner_.lock()) owner->peers().break_if_interrupted();
      // The caller is about to get its tensors back.
      while (!queue_->wait(done, kPollInterval, false)) continue;
    }
    rethrow_interrupt();
    return Work::wait();
  }

 private:
  const std::shared_ptr<JobQueue> queue_;
  const std::weak_ptr<Communicator> owner_;
  std::exception_ptr error_;
};

// It lives until it is done, even if its Work is dropped.
struct TensorMessage : PendingOperation, Outcome {
  TensorMessage(const char* name, const at::Tensor& tensor)
      : Outcome(tensor), name(name), storage(tensor.storage()) {}

  std::exception_ptr exception() const {
    return error.empty() ? nullptr : error_of([&] { raise_backend_error(name, error); });
  }
  void on_done() override { set(exception()); }

  const char* const name;
  const c10::Storage storage;  // Assigning to the tensor's `data` gives it another.
};

class MessageWork : public BackendWork {
 public:
  MessageWork(const CallInfo& call, const std::shared_ptr<TensorMessage>& message,
              std::weak_ptr<Communicator> owner)
      : BackendWork(call, at::hasCallbacks(), message),
        message_(*message),
        owner_(std::move(owner)) {}

  bool wait(std::chrono::milliseconds limit) override {
    if (const auto owner = owner_while_pending()) {
      const bool done = owner->point_to_point().wait(
          message_, limit == kNoTimeout ? std::nullopt : std::optional(limit));
      if (!done) raise_limit_reached(limit);
    }
    // A group that is being destroyed is about to fail the message, and a background thread may be
    // in the middle of completing its future.
    while (!isCompleted()) std::this_thread::yield();
    rethrow_interrupt();
    return Work::wait();
  }

  bool isCompleted() override {
    if (const auto owner = owner_while_pending()) owner->point_to_point().poll();
    if (!message_.done.load()) return false;
    complete(message_.exception());
    return outcome_->is_set();
  }

  FuturePointer getFuture() override { return future(Outcome::kOutputs); }
  FuturePointer getFutureResult() override { return future(Outcome::kStatus); }

  int sourceRank() const override {
    TORCH_CHECK(message_.done.load(), name_, ": the source is known once the message has arrived");
    return message_.peer;
  }

 private:
  std::shared_ptr<Communicator> owner_while_pending() const {
    if (message_.done.load()) return nullptr;
    TORCH_CHECK(!forked(), name_, ": a forked child cannot wait on it");
    return owner_.lock();
  }

  FuturePointer future(Outcome::FutureKind kind) {
    const auto owner = owner_while_pending();
    if (!owner || !owner->point_to_point().request_callback(message_, kind == Outcome::kOutputs)) {
      while (!isCompleted()) std::this_thread::yield();
    }
    return outcome_->future(kind);
  }

  TensorMessage& message_;  // Kept alive as `outcome_`.
  const std::weak_ptr<Communicator> owner_;
};

}  // namespace

void raise_backend_error(const char* name, const std::string& cause) {
  C10_THROW_ERROR(DistBackendError, name + (": " + cause));
}

WorkPointer queue_collective(const CallInfo& call, const std::shared_ptr<JobQueue>& queue,
                             const std::shared_ptr<Communicator>& communicator,
                             std::function<void()> body) {
  // Storages, because assigning to a tensor's `data` gives it another.
  std::vector<c10::IValue> kept;
  for (const auto& tensors : {call.outputs, call.inputs}) {
    for (const at::Tensor& tensor : tensors) {
      kept.push_back(tensor.has_storage() ? c10::IValue(tensor.storage()) : c10::IValue(tensor));
    }
  }
  auto work = c10::make_intrusive<CollectiveWork>(call, queue, communicator);
  queue->push({[work, body = std::move(body)] { work->run(body); },
               [work, kept = std::move(kept)] { work->complete(); }});
  return work;
}

WorkPointer completed_work(const CallInfo& call) {
  auto work =
      c10::make_intrusive<BackendWork>(call, false, std::make_shared<Outcome>(call.outputs));
  work->complete(nullptr);
  return work;
}

WorkPointer post_message(const CallInfo& call, const std::shared_ptr<Communicator>& communicator,
                         int peer, int tag) {
  const bool sending = call.type == c10d::OpType::SEND;
  const at::Tensor& tensor = sending ? call.inputs[0] : call.outputs[0];
  const Block block = block_of(call.name, tensor, !sending);
  const auto message = std::make_shared<TensorMessage>(call.name, tensor);
  message->sending = sending;
  message->peer = peer;
  message->tag = tag;
  message->dtype = static_cast<uint8_t>(tensor.scalar_type());
  message->element_bytes = tensor.itemsize();
  message->block = block;
  message->timeout = call.timeout;
  auto work = c10::make_intrusive<MessageWork>(call, message, communicator);
  reporting_failure(call.name, [&] { communicator->point_to_point().post(message); });
  return work;
}

}  // namespace torch_ext::comm
