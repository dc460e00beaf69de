// Messages between hosts, with Gloo's rules: sends and receives with the same tag pair up in the
// order in which they were started, bytes flow once both have been, and a message may be shorter
// than its receive's buffer.
#pragma once

#include <cstddef>
#include <memory>
#include <stdexcept>

#include "comm/schedule/schedule.h"

namespace torch_ext::comm {

// The tags above those that schedules use. Nothing is ever sent with kSilentTag, so a receive with
// that tag never completes.
enum ReservedTag : int { kAgreementTag = kTransferTags, kPacketTag, kSilentTag };

constexpr int kAnyPeer = -1;

// The peer's connection is closed, or this rank has disconnected.
struct ConnectionLost : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A send or receive in progress. Destroying it ends the network's use of its memory.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // Returns true when the transfer is over, after which it must not be called again, and false if
  // wake() came first. Throws ConnectionLost.
  virtual bool wait() = 0;

  // From any thread: makes the current wait return, or else the next one.
  virtual void wake() = 0;

  // The sender, once a receive is over.
  virtual int source() const = 0;
};

class Network {
 public:
  virtual ~Network() = default;

  // These do not block. They throw ConnectionLost. A receive's `peer` may be kAnyPeer.
  virtual std::unique_ptr<Transfer> send(int peer, int tag, const void* data, size_t bytes) = 0;
  virtual std::unique_ptr<Transfer> receive(int peer, int tag, void* data, size_t bytes) = 0;

  // From any thread: closes every connection, which fails the transfers at both of their ends.
  virtual void disconnect() = 0;
};

}  // namespace torch_ext::comm
