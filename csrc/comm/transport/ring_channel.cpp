#include "comm/transport/ring_channel.h"

#include <algorithm>

namespace torch_ext::comm {
namespace {

// A message is cut into several packets, so that the receiver copies one while the sender copies
// the next. Smaller packets than these would spend their time on synchronisation.
constexpr int64_t kPacketsPerMessage = 8, kMinPayload = 4 << 10, kMaxPayload = 64 << 10;

int64_t size_in_ring(int64_t payload_bytes) {
  return sizeof(Packet) + round_up(payload_bytes, sizeof(Packet));
}

class RingChannel : public Channel {
 public:
  RingChannel(const HostMemory& memory, int own, int peer)
      : memory_(memory),
        own_(own),
        peer_(peer),
        capacity_(memory.ring_bytes()),
        out_(memory.ring_state(own, peer)),
        in_(memory.ring_state(peer, own)) {}

  Packet* reserve(int64_t wanted, int64_t total) override {
    if (written_ == 0) memory_.commit_ring(own_, peer_);
    const int64_t part = round_up(total / kPacketsPerMessage, sizeof(Packet));
    // A packet never wraps round the ring's end.
    const int64_t to_end = capacity_ - written_ % capacity_ - sizeof(Packet);
    const int64_t payload_bytes =
        std::min({wanted, std::clamp(part, kMinPayload, kMaxPayload), capacity_ / 4, to_end});
    reserved_ = size_in_ring(payload_bytes);
    if (!has_room()) return nullptr;
    Packet* packet = packet_at(own_, peer_, written_);
    packet->payload_bytes = payload_bytes;
    return packet;
  }

  uint64_t commit() override {
    out_.written.store(written_ += reserved_, std::memory_order_release);
    memory_.control(peer_).packets.signal();
    return 0;
  }

  // Shared memory outlives the process that wrote it.
  bool delivered(uint64_t) const override { return true; }

  const Packet* peek() override {
    if (read_ == peer_written_) peer_written_ = in_.written.load(std::memory_order_acquire);
    return read_ == peer_written_ ? nullptr : packet_at(peer_, own_, read_);
  }

  void pop() override {
    in_.read.store(read_ += size_in_ring(packet_at(peer_, own_, read_)->payload_bytes));
    if (in_.writer_waits.load() && in_.writer_waits.exchange(false)) {
      memory_.control(peer_).packets.signal();
    }
  }

  int64_t eager_credit() const override { return capacity_; }

 private:
  Packet* packet_at(int from, int to, int64_t position) const {
    return reinterpret_cast<Packet*>(memory_.ring(from, to) + position % capacity_);
  }

  // Either the last load here sees the reader's pop, or that pop sees `writer_waits`.
  bool has_room() {
    const int64_t needed = written_ + reserved_ - capacity_;
    if (peer_read_ >= needed || (peer_read_ = out_.read.load()) >= needed) return true;
    out_.writer_waits.store(true);
    return (peer_read_ = out_.read.load()) >= needed;
  }

  const HostMemory& memory_;
  const int own_, peer_;
  const int64_t capacity_;
  RingState &out_, &in_;
  int64_t written_ = 0, read_ = 0, reserved_ = 0;
  int64_t peer_written_ = 0, peer_read_ = 0;  // As last seen. Loading them is a cache miss.
};

}  // namespace

std::unique_ptr<Channel> ring_channel(const HostMemory& memory, int own, int peer) {
  return std::make_unique<RingChannel>(memory, own, peer);
}

}  // namespace torch_ext::comm
