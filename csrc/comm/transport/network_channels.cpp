#include "comm/transport/network_channels.h"

#include <algorithm>
#include <cstring>

namespace torch_ext::comm {
namespace {

constexpr int64_t kMaxPacketPayload = 256 << 10;

// Several receives are open at once, so that the link does not idle during each one's handshake.
constexpr size_t kOpenReceives = 4;

// For all peers together.
constexpr int64_t kMaxBytesInFlight = 2 << 20, kTotalEagerCredit = 2 << 20;

int64_t size_with_payload(int64_t payload_bytes) { return sizeof(Packet) + payload_bytes; }

std::unique_ptr<Packet[]> new_packet(int64_t payload_bytes) {
  // Raw storage, because constructing each element would write the whole buffer.
  return std::unique_ptr<Packet[]>(static_cast<Packet*>(
      ::operator new[](size_with_payload(payload_bytes), std::align_val_t{alignof(Packet)})));
}

}  // namespace

class NetworkChannels::PeerChannel : public Channel {
 public:
  PeerChannel(NetworkChannels& owner, int peer)
      : owner_(owner), peer_(peer), state_(owner.peers_[peer]) {}

  Packet* reserve(int64_t wanted, int64_t) override {
    if (owner_.bytes_in_flight_.load() >= kMaxBytesInFlight) return nullptr;
    const int64_t payload_bytes = std::min(wanted, kMaxPacketPayload);
    reserved_ = new_packet(payload_bytes);
    reserved_[0].payload_bytes = payload_bytes;
    return reserved_.get();
  }

  uint64_t commit() override {
    const int64_t bytes = size_with_payload(reserved_[0].payload_bytes);
    try {
      auto transfer = owner_.network_.send(peer_, kPacketTag, reserved_.get(), bytes);
      owner_.bytes_in_flight_ += bytes;
      const std::lock_guard lock(owner_.mutex_);
      owner_.sends_.push_back({peer_, std::move(reserved_), std::move(transfer)});
      owner_.changed_.notify_all();
    } catch (const ConnectionLost&) {
      // It is never delivered, and connected_to() tells why.
    }
    return ++committed_;
  }

  bool delivered(uint64_t ticket) const override { return state_.delivered_count.load() >= ticket; }

  const Packet* peek() override {
    if (popped_ == state_.arrived_count.load()) return nullptr;
    const std::lock_guard lock(owner_.mutex_);
    return state_.arrived.front().get();
  }

  void pop() override {
    const std::lock_guard lock(owner_.mutex_);
    state_.arrived.pop_front();
    ++popped_;
  }

  int64_t eager_credit() const override { return owner_.eager_credit_; }

 private:
  NetworkChannels& owner_;
  const int peer_;
  Peer& state_;
  Buffer reserved_;
  uint64_t committed_ = 0, popped_ = 0;
};

NetworkChannels::NetworkChannels(Network& network, const Members& members, EventCount& events)
    : network_(network),
      events_(events),
      eager_credit_(kTotalEagerCredit / members.size()),
      peers_(members.size()) {
  for (int peer = 0; peer < members.size(); ++peer) {
    if (members.local_rank_of(peer) >= 0) continue;
    peers_[peer].probe = network.receive(peer, kSilentTag, &probe_buffer_, 1);
  }
  receiver_ = std::thread([this] { receive_packets(); });
  sender_ = std::thread([this] { finish_sends(); });
}

NetworkChannels::~NetworkChannels() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    if (awaited_receive_) awaited_receive_->wake();
    if (awaited_send_) awaited_send_->wake();
  }
  changed_.notify_all();
  receiver_.join();
  sender_.join();
}

std::unique_ptr<Channel> NetworkChannels::channel_to(int peer) {
  return std::make_unique<PeerChannel>(*this, peer);
}

bool NetworkChannels::connected_to(int peer) {
  const std::lock_guard lock(mutex_);
  std::unique_ptr<Transfer>& probe = peers_[peer].probe;
  if (!probe) return false;
  try {
    probe->wake();
    probe->wait();
  } catch (const ConnectionLost&) {
    probe.reset();
  }
  return probe != nullptr;
}

// Waits with the lock released. Returns whether the transfer has succeeded.
bool NetworkChannels::wait(Transfer& transfer, Transfer*& awaited,
                           std::unique_lock<std::mutex>& lock) {
  if (closing_) return false;
  awaited = &transfer;
  lock.unlock();
  bool succeeded = false;
  try {
    succeeded = transfer.wait();
  } catch (const ConnectionLost&) {
    // connected_to() reports it.
  }
  lock.lock();
  awaited = nullptr;
  return succeeded;
}

void NetworkChannels::receive_packets() {
  std::list<InFlight> receives;
  std::unique_lock lock(mutex_);
  while (!closing_) {
    try {
      while (receives.size() < kOpenReceives) {
        Buffer buffer = new_packet(kMaxPacketPayload);
        auto transfer = network_.receive(kAnyPeer, kPacketTag, buffer.get(),
                                         size_with_payload(kMaxPacketPayload));
        receives.push_back({kAnyPeer, std::move(buffer), std::move(transfer)});
      }
    } catch (const ConnectionLost&) {
      // A peer has gone in the middle of a send. Others may yet be heard.
      if (receives.empty()) changed_.wait_for(lock, std::chrono::milliseconds(50));
      if (receives.empty()) continue;
    }
    InFlight& oldest = receives.front();
    if (wait(*oldest.transfer, awaited_receive_, lock)) {
      // A small packet may stay queued for long, and must not keep a large buffer.
      if (const int64_t bytes = oldest.buffer[0].payload_bytes; bytes < kMaxPacketPayload / 2) {
        Buffer exact = new_packet(bytes);
        std::memcpy(exact.get(), oldest.buffer.get(), size_with_payload(bytes));
        oldest.buffer = std::move(exact);
      }
      Peer& peer = peers_[oldest.transfer->source()];
      peer.arrived.push_back(std::move(oldest.buffer));
      ++peer.arrived_count;
      events_.signal();
    }
    receives.pop_front();
  }
}

// Each peer always has receives open, so waiting for sends in their order holds none up for long.
void NetworkChannels::finish_sends() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !sends_.empty(); });
    if (closing_) return;
    InFlight& oldest = sends_.front();
    if (wait(*oldest.transfer, awaited_send_, lock)) ++peers_[oldest.peer].delivered_count;
    bytes_in_flight_ -= size_with_payload(oldest.buffer[0].payload_bytes);
    sends_.pop_front();
    events_.signal();
  }
}

}  // namespace torch_ext::comm
