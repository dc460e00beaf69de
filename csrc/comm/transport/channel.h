// A pair of ordered packet streams, one in each direction, that carries two ranks' sends and
// receives. mailbox.h explains the kinds of packet, and eager credit.
#pragma once

#include <cstdint>

namespace torch_ext::comm {

struct alignas(64) Packet {
  enum class Kind : uint8_t { Eager, Offer, Accept, Data };

  Kind kind;
  uint8_t dtype = 0;  // A c10::ScalarType.
  int32_t tag = 0;
  uint64_t id = 0;       // The message's number among those that its sender has sent to this peer.
  int64_t bytes = 0;     // The whole message's size. An Accept has 0 to decline the message.
  int64_t released = 0;  // How much eager credit this packet's sender has given back so far.
  int64_t payload_bytes = 0;

  // The payload follows the packet.
  char* payload() const { return reinterpret_cast<char*>(const_cast<Packet*>(this) + 1); }
};

// No method blocks. When a packet arrives, when there is room again and when a packet is delivered,
// the channel signals the rank's ControlBlock::packets. One thread uses it at a time.
class Channel {
 public:
  virtual ~Channel() = default;

  // Returns room for a packet with up to `wanted` bytes of a message of `total` bytes, or null if
  // there is none yet. The packet's `payload_bytes` says how many bytes fit: all of `wanted`, or a
  // multiple of 64.
  virtual Packet* reserve(int64_t wanted, int64_t total) = 0;

  // Sends the reserved packet. Returns a ticket for delivered().
  virtual uint64_t commit() = 0;

  // Whether the packet will arrive even if this process exits now.
  virtual bool delivered(uint64_t ticket) const = 0;

  // The oldest packet that has arrived, or null. It stays valid until pop().
  virtual const Packet* peek() = 0;
  virtual void pop() = 0;

  // How many bytes a rank may send ahead of the matching receives.
  virtual int64_t eager_credit() const = 0;
};

}  // namespace torch_ext::comm
