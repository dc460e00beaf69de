// Finds out which of a group's collectives can no longer succeed, and why.
//
// A rank that stops, in whatever way, fails the collectives that it has not finished, and only
// those: if it exits after its last collective, slower ranks still finish that one. Within a host,
// ranks read such news from each other's control blocks. Between hosts it goes both ways round a
// ring of the hosts' leaders, so that it also gets past a dead one.
//
// The ring has TCP connections of its own. The Network's connections would not do: a child process
// inherits them and so hides its parent's death, and writing to a rank that has exited makes that
// rank's kernel drop the data that it has yet to deliver.
#pragma once

#include <list>
#include <string>

#include "comm/faults/watchdog.h"
#include "comm/shm/host_memory.h"
#include "comm/transport/network.h"
#include "comm/transport/socket.h"

namespace torch_ext::comm {

// A leader's connection to the leader of the host before or after its own.
struct RingLink {
  int rank, socket;  // The socket stays the caller's to close.
};

class Monitor : private Watchdog::Client {
 public:
  Monitor(const Members& members, const HostMemory& memory, const std::vector<RingLink>& ring);
  virtual ~Monitor();

  bool fails(uint64_t sequence) const { return sequence >= first_failed_.load(); }
  std::string cause() const;  // Empty while no failure is known.

  // Records that collectives fail from number `from` on, and tells the other ranks. It does nothing
  // if that is already known.
  void record_failure(uint64_t from, const std::string& cause);

  // Reads now what the host's other ranks have recorded, without waiting for the next poll.
  void read_notices();

  // Tells every rank that a wait in this collective has reached its timeout.
  void report_timeout(uint64_t sequence) { spread(Notice::Kind::Timeout, sequence); }
  bool overdue(uint64_t sequence) const { return sequence <= control_.overdue.load(); }

  // A receive from any source fails when a rank dies, but not when one exits normally.
  void announce_clean_exit();
  void report_death(int rank) { spread(Notice::Kind::DeadRank, rank + 1); }
  int dead_rank() const { return control_.dead_rank.load() - 1; }  // Negative if none.

  // A leader calls this just before it tells other hosts that all its ranks have entered the
  // collective.
  void announce(uint64_t sequence) { announced_.store(sequence); }

  // Returns a rank of this host, or an adjacent leader, that has had no heartbeat for `silence`.
  // Negative if there is none.
  int silent_rank(Clock::duration silence) const;

  // Transfer::wait, but it returns false within kPollInterval if the transfer is not over.
  bool wait_one_interval(Transfer& transfer);

 private:
  // What travels round the ring.
  struct Notice {
    enum class Kind : uint64_t { Failure, Heartbeat, CleanExit, DeadRank, Timeout };
    Kind kind;
    uint64_t value = 0;  // The sender's ControlBlock::dead_rank or ::overdue, by `kind`.
    FailureNotice failure{};
  };

  struct Heartbeat {
    int rank;
    uint64_t count = 0;
    Clock::time_point heard = Clock::now();
  };

  // A connection of the ring. Each end sends a heartbeat only in answer to the other's, at its next
  // poll, so that heartbeats do not pile up for a frozen process.
  struct Link {
    explicit Link(RingLink link) : socket(link.socket), heartbeat{link.rank} {}

    Socket socket;
    Heartbeat heartbeat;
    bool heartbeat_due = true, leaving = false, closed = false;
  };

  void on_attach() override;
  void on_poll() override;
  void list_sockets(std::vector<int>& sockets) override;
  void on_readable() override;
  void on_detach() override;

  void check_liveness(int local_rank);
  void exchange_heartbeats();
  void handle(Link& link, const Notice& notice);
  void spread(Notice::Kind kind, uint64_t value);
  void send_to_ring(const Notice& notice);

  const Members& members_;
  const HostMemory& memory_;
  ControlBlock& control_;
  const std::shared_ptr<Watchdog> watchdog_ = Watchdog::get();
  std::atomic<uint64_t> first_failed_{UINT64_MAX}, announced_{0};

  mutable std::mutex mutex_;
  std::string cause_;
  std::vector<Heartbeat> host_heartbeats_;  // By local rank.
  std::list<Link> links_;
  Transfer* awaited_ = nullptr;
};

}  // namespace torch_ext::comm
