// The channels from one rank to all the ranks on other hosts. Each packet is one network message.
// The network reports a finished transfer only to a thread that blocks on it, so one thread waits
// for the packets that arrive, and another for those that leave.
#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <vector>

#include "comm/shm/host_memory.h"
#include "comm/transport/channel.h"
#include "comm/transport/network.h"

namespace torch_ext::comm {

class NetworkChannels {
 public:
  // `events` is the rank's ControlBlock::packets.
  NetworkChannels(Network& network, const Members& members, EventCount& events);
  ~NetworkChannels();

  // The channel must not outlive this object.
  std::unique_ptr<Channel> channel_to(int peer);

  bool connected_to(int peer);

 private:
  class PeerChannel;
  using Buffer = std::unique_ptr<Packet[]>;  // A packet and its payload.

  struct InFlight {
    int peer;
    Buffer buffer;
    std::unique_ptr<Transfer> transfer;
  };

  struct Peer {
    std::list<Buffer> arrived;
    std::atomic<uint64_t> arrived_count{0}, delivered_count{0};
    // A receive that is never matched, and so ends only when the connection does. Null after that.
    std::unique_ptr<Transfer> probe;
  };

  void receive_packets();
  void finish_sends();
  bool wait(Transfer& transfer, Transfer*& awaited, std::unique_lock<std::mutex>& lock);

  Network& network_;
  EventCount& events_;
  const int64_t eager_credit_;
  char probe_buffer_ = 0;
  std::atomic<int64_t> bytes_in_flight_{0};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;  // By rank.
  std::list<InFlight> sends_;
  Transfer *awaited_receive_ = nullptr, *awaited_send_ = nullptr;
  bool closing_ = false;
  std::thread receiver_, sender_;
};

}  // namespace torch_ext::comm
