#include "comm/c10d/gloo.h"

namespace torch_ext::comm {
namespace {

// Gloo closes every connection when one of its waits times out, so the callers keep the time.
constexpr std::chrono::hours kForever{24 * 365 * 10};

template <typename Body>
auto throwing_connection_lost(Body&& body) {
  try {
    return body();
  } catch (const std::exception& error) {
    throw ConnectionLost(error.what());
  }
}

class GlooTransfer : public Transfer {
 public:
  explicit GlooTransfer(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool wait() override {
    return throwing_connection_lost([&] { return work_->wait(kForever); });
  }

  // Despite its name, this only ends the wait. The transfer goes on.
  void wake() override { work_->abort(); }

  int source() const override { return work_->sourceRank(); }

 private:
  const c10::intrusive_ptr<c10d::Work> work_;
};

class GlooNetwork : public Network {
 public:
  explicit GlooNetwork(c10::intrusive_ptr<c10d::Backend> gloo) : gloo_(std::move(gloo)) {}

  std::unique_ptr<Transfer> send(int peer, int tag, const void* data, size_t bytes) override {
    auto tensors = bytes_at(const_cast<void*>(data), bytes);
    return std::make_unique<GlooTransfer>(
        throwing_connection_lost([&] { return gloo_->send(tensors, peer, tag); }));
  }

  std::unique_ptr<Transfer> receive(int peer, int tag, void* data, size_t bytes) override {
    auto tensors = bytes_at(data, bytes);
    return std::make_unique<GlooTransfer>(throwing_connection_lost([&] {
      return peer == kAnyPeer ? gloo_->recvAnysource(tensors, tag)
                              : gloo_->recv(tensors, peer, tag);
    }));
  }

  // A timeout is the only way that Gloo offers to close its connections.
  void disconnect() override {
    char nothing;
    auto tensors = bytes_at(&nothing, 1);
    try {
      gloo_->recvAnysource(tensors, kSilentTag)->wait(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      // As intended.
    }
  }

 private:
  static std::vector<at::Tensor> bytes_at(void* data, int64_t bytes) {
    return {at::for_blob(data, {bytes}).options(at::kByte).target_device(at::kCPU).make_tensor()};
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
};

}  // namespace

std::unique_ptr<Network> gloo_network(c10::intrusive_ptr<c10d::Backend> gloo) {
  return std::make_unique<GlooNetwork>(std::move(gloo));
}

}  // namespace torch_ext::comm
