#include "comm/c10d/gloo.h"

#include <ATen/core/grad_mode.h>

#include "comm/c10d/arguments.h"
#include "comm/c10d/session.h"

namespace torch_ext::comm {
namespace {

using c10d::OpType;

// The core's tags lie here, where a user's are unlikely to.
constexpr int kFirstTag = 0x7e57e000;
constexpr int kUnusedTag = kFirstTag + kTagsInUse;

// Gloo closes every connection when one of its waits times out, so Peers keeps the time instead.
constexpr std::chrono::hours kForever{24 * 365 * 10};

class GlooTransfer : public Transfer {
 public:
  explicit GlooTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool wait() override {
    try {
      return work_->wait(kForever);
    } catch (const std::exception& error) {
      throw ConnectionLost(error.what());
    }
  }

  // Despite its name, this only ends the wait. The transfer goes on.
  void wake() override { work_->abort(); }

  int source() const { return work_->sourceRank(); }

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

// A collective's wait cannot be woken, but a time limit on it does no harm.
class GlooCollective : public Transfer {
 public:
  explicit GlooCollective(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool wait() override {
    try {
      return work_->wait(kPollInterval);
    } catch (const std::exception& error) {
      if (!work_->isCompleted() || work_->isSuccess()) return false;
      throw ConnectionLost(error.what());
    }
  }

  void wake() override {}

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

class GlooNetwork : public Network {
 public:
  explicit GlooNetwork(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  std::unique_ptr<Transfer> send(int peer, int tag, const void* data, size_t bytes) override {
    return start(OpType::SEND, peer, kFirstTag + tag, const_cast<void*>(data), bytes);
  }

  std::unique_ptr<Transfer> receive(int peer, int tag, void* data, size_t bytes) override {
    return start(OpType::RECV, peer, kFirstTag + tag, data, bytes);
  }

  // A timeout is the only way that Gloo offers to close its connections.
  void disconnect() override {
    char nothing;
    std::vector<at::Tensor> tensors{bytes_at(&nothing, 1)};
    try {
      gloo_->recvAnysource(tensors, kUnusedTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // As intended.
    }
  }

  std::unique_ptr<Transfer> start(OpType type, int peer, int tag, void* data, size_t bytes) {
    std::vector<at::Tensor> tensors{bytes_at(data, bytes)};
    try {
      return std::make_unique<GlooTransfer>(type == OpType::SEND ? gloo_->send(tensors, peer, tag)
                                            : type == OpType::RECV
                                                ? gloo_->recv(tensors, peer, tag)
                                                : gloo_->recvAnysource(tensors, tag));
    } catch (const std::exception& error) {
      throw ConnectionLost(error.what());
    }
  }

  c10d::Backend& gloo() { return *gloo_; }

 private:
  static at::Tensor bytes_at(void* data, int64_t bytes) {
    return at::for_blob(data, {bytes}).options(at::kByte).target_device(at::kCPU).make_tensor();
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

GlooNetwork& network_of(Peers& peers) { return static_cast<GlooNetwork&>(peers.network()); }

// As with Gloo's own, it counts as completed only once it has been waited for.
class PointToPoint : public c10d::Work {
 public:
  PointToPoint(const std::shared_ptr<Communicator>& owner, OpType type, const at::Tensor& tensor,
               int peer, int tag, Timeout timeout)
      : Work(owner->peers().members().rank(), type),
        owner_(owner),
        name_(type == OpType::SEND ? "send" : "recv"),
        tensor_(tensor),
        block_(block_of(name_, tensor, type != OpType::SEND)),
        timeout_(timeout),
        message_{peer, nullptr} {
    Peers& peers = owner->peers();
    TORCH_CHECK_VALUE(type == OpType::RECVANYSOURCE ||
                          (peer >= 0 && peer < peers.members().size() && peer != rank_),
                      name_, ": rank ", peer, " is not another rank of this group");
    TORCH_CHECK_VALUE(tag >= 0 && (tag < kFirstTag || tag > kUnusedTag), name_, ": tag ", tag,
                      " is negative or reserved");
    if (block_.layout) {
      // For a receive too, because a short message leaves the rest of the tensor as it was.
      packed_.resize(tensor.nbytes());
      block_.read(0, block_.count, tensor.itemsize(), packed_.data());
    }
    reporting_failure(name_, [&] {
      peers.check({0, timeout});
      try {
        char* data = block_.layout ? packed_.data() : block_.data;
        message_.transfer = network_of(peers).start(type, peer, tag, data, tensor.nbytes());
      } catch (const ConnectionLost&) {
        peers.fail_on_lost_connection({0, timeout}, peer);
      }
    });
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const std::lock_guard lock(waiting_);
    if (message_.transfer) {
      std::exception_ptr error;
      try {
        reporting_failure(name_, [&] { complete(timeout == kNoTimeout ? timeout_ : timeout); });
      } catch (const c10::Error&) {
        error = std::current_exception();
      }
      message_.transfer.reset();
      finish(error);
    }
    return Work::wait();
  }

  int sourceRank() const override { return message_.peer; }
  std::vector<at::Tensor> result() override { return {tensor_}; }

 private:
  void complete(Timeout timeout) {
    const auto owner = owner_.lock();
    if (!owner) throw Failure("the group has been destroyed");
    owner->peers().await({0, timeout}, message_);
    if (opType_ == OpType::SEND) return;
    message_.peer = static_cast<GlooTransfer&>(*message_.transfer).source();
    if (block_.layout) block_.write(0, block_.count, tensor_.itemsize(), packed_.data());
  }

  const std::weak_ptr<Communicator> owner_;
  const char* const name_;
  const at::Tensor tensor_;
  const Block block_;
  const Timeout timeout_;
  std::vector<char> packed_;
  std::mutex waiting_;
  Message message_;
};

}  // namespace

std::unique_ptr<Network> gloo_network(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_unique<GlooNetwork>(std::move(gloo));
}

c10::intrusive_ptr<c10d::Work> start_point_to_point(const std::shared_ptr<Communicator>& owner,
                                                    OpType type, const at::Tensor& tensor, int peer,
                                                    int tag, Timeout timeout) {
  return c10::make_intrusive<PointToPoint>(owner, type, tensor, peer, tag, timeout);
}

void sparse_all_reduce(Peers& peers, const Call& call, const at::Tensor& tensor) {
  // Gloo's thread writes the result in a way that autograd refuses for a leaf.
  const bool tracked = tensor.requires_grad();
  std::vector<at::Tensor> tensors{tracked ? tensor.detach().clone() : tensor};
  auto work = network_of(peers).gloo().allreduce(tensors);
  peers.await(call, {-1, std::make_unique<GlooCollective>(std::move(work))});
  const at::NoGradGuard untracked;
  if (tracked) tensor.copy_(tensors[0]);
}

}  // namespace torch_ext::comm
