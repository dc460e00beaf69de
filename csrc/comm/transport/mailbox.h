// Matches one rank's sends and receives with those of its peers, and moves their data through
// channels. It never blocks, and one thread uses it at a time.
//
// As in MPI, a message takes one of two protocols:
// - Eager: its data follows at once. If no receive matches it yet, the receiver keeps a copy. The
//   sender has a credit of bytes that bounds those copies, and gets it back as they are matched.
// - Rendezvous, when the credit does not cover it: the sender sends an Offer, and the data waits
//   for the Accept that the receiver sends when a receive matches.
// Messages from one rank with one tag match receives in the order in which both were posted.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "comm/schedule/block.h"
#include "comm/schedule/header.h"
#include "comm/transport/channel.h"
#include "comm/transport/network.h"

namespace torch_ext::comm {

// A send or a receive.
struct Operation {
  using List = std::list<std::shared_ptr<Operation>>;
  virtual ~Operation() = default;

  bool sending = false;
  int peer = kAnyPeer;  // A receive from any peer gets the sender's rank when it is matched.
  int tag = 0;
  uint8_t dtype = 0;
  int element_bytes = 1;
  Block block;

  std::string error;        // Empty unless it has failed.
  int64_t moved = 0;        // Bytes so far.
  bool needs_peer = false;  // Whether it may be waiting for the peer: a send, or a matched receive.
  List::iterator position;  // In Mailbox::pending().

  int64_t bytes() const { return block.count * element_bytes; }
};

class Mailbox {
 public:
  // `channels` is indexed by rank, and null for this one.
  Mailbox(const Members& members, CodeNames names, std::vector<std::unique_ptr<Channel>> channels);

  void post(std::shared_ptr<Operation> operation);

  // Reads and writes at most one packet per peer. Returns whether anything has happened.
  bool progress();

  const Operation::List& pending() const { return pending_; }
  Operation::List take_finished() { return std::exchange(finished_, {}); }

  // Closing means that no more receives will be posted. Unmatched receives then fail, and offers
  // are declined.
  void set_closing(bool closing);

  // Ends every operation. The mailbox must not be used afterwards.
  void fail_all(const std::string& cause);

 private:
  // A message that has begun to arrive.
  struct Incoming {
    int peer;
    Packet envelope;  // Its first packet, Eager or Offer, without the payload.
    int64_t arrived = 0;
    Operation* receive = nullptr;
    std::unique_ptr<char[]> copy{};  // The data of an eager message that no receive has matched.
  };

  struct Outgoing {
    Packet packet;
    Operation* operation;  // Null if nothing depends on the packet's delivery.
  };

  // The channel to one peer, and the messages under way on it.
  struct Link {
    std::unique_ptr<Channel> channel;
    // Packets to be written. `data` has the Data packets, which wait until `urgent` is empty.
    std::list<Outgoing> urgent, data;
    // Operations whose last packet is written but not yet delivered, with that packet's ticket.
    std::list<std::pair<uint64_t, Operation*>> undelivered;
    std::map<uint64_t, Operation*> offered;  // Sends that await an Accept, by id.
    std::map<uint64_t, Incoming> incoming;   // By id.
    int receiving = 0;                       // How many of `incoming` are matched.
    uint64_t next_id = 0;
    int64_t credit_used = 0, credit_returned = 0;  // By this rank as a sender, in total.
    int64_t credit_released = 0;                   // By this rank as a receiver, in total.
  };

  bool write_packet(Link& link);
  bool read_packet(int peer);
  void on_envelope(int peer, const Packet& packet);
  void on_accept(Link& link, const Packet& packet);
  void on_payload(Incoming& message, const char* payload, int64_t bytes);
  void match(Incoming& message, Operation& receive);
  void decline(Incoming& offer, Operation* receive);
  void finish(Operation& operation);

  const Members& members_;
  const CodeNames names_;
  std::vector<Link> links_;  // By rank.
  Operation::List pending_, finished_;
  std::list<Operation*> unmatched_receives_;  // Oldest first.
  std::list<Incoming*> unmatched_messages_;   // Oldest first.
  bool closing_ = false;
};

}  // namespace torch_ext::comm
