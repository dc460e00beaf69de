#include "memory_network.h"

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <list>
#include <mutex>
#include <utility>

namespace torch_ext::comm {
namespace {

class MemoryTransfer;

struct Switchboard {
  std::mutex mutex;
  std::list<MemoryTransfer*> unmatched;  // Oldest first.
  std::vector<bool> disconnected;
};

class MemoryTransfer : public Transfer {
 public:
  struct Route {
    int from, to, tag;
    bool matches(const Route& other) const {
      return (from == other.from || from == kAnyPeer || other.from == kAnyPeer) && to == other.to &&
             tag == other.tag;
    }
  };

  MemoryTransfer(std::shared_ptr<Switchboard> board, Route route, bool sending, void* data,
                 size_t bytes)
      : board_(std::move(board)), route_(route), sending_(sending), data_(data), bytes_(bytes) {
    const std::lock_guard lock(board_->mutex);
    if (cut()) throw ConnectionLost("the connection is closed");
    auto& unmatched = board_->unmatched;
    const auto match = std::find_if(unmatched.begin(), unmatched.end(), [&](const auto* other) {
      return other->route_.matches(route) && other->sending_ != sending;
    });
    if (match == unmatched.end()) {
      unmatched.push_back(this);
      return;
    }
    MemoryTransfer& other = **match;
    MemoryTransfer &send = sending ? *this : other, &receive = sending ? other : *this;
    const bool fits =
        route.tag == kPacketTag ? send.bytes_ <= receive.bytes_ : send.bytes_ == receive.bytes_;
    if (!fits) throw std::length_error("a send and its receive differ in size");
    unmatched.erase(match);
    std::memcpy(receive.data_, send.data_, send.bytes_);
    receive.route_ = send.route_;
    over_ = other.over_ = true;
    other.notify();
  }

  ~MemoryTransfer() override {
    const std::lock_guard lock(board_->mutex);
    board_->unmatched.remove(this);
  }

  bool wait() override {
    std::unique_lock lock(board_->mutex);
    changed_.wait(lock, [&] { return over_ || woken_ || cut(); });
    if (!over_ && cut()) throw ConnectionLost("the connection is closed");
    return !std::exchange(woken_, false);
  }

  void wake() override {
    const std::lock_guard lock(board_->mutex);
    woken_ = true;
    notify();
  }

  int source() const override { return route_.from; }

  void notify() { changed_.notify_one(); }

 private:
  bool cut() const {
    return route_.from != kAnyPeer &&
           (board_->disconnected[route_.from] || board_->disconnected[route_.to]);
  }

  const std::shared_ptr<Switchboard> board_;
  Route route_;
  const bool sending_;
  void* const data_;
  const size_t bytes_;
  std::condition_variable changed_;
  bool over_ = false, woken_ = false;
};

class MemoryNetwork : public Network {
 public:
  MemoryNetwork(std::shared_ptr<Switchboard> board, int rank)
      : board_(std::move(board)), rank_(rank) {}
  ~MemoryNetwork() override { MemoryNetwork::disconnect(); }

  std::unique_ptr<Transfer> send(int peer, int tag, const void* data, size_t bytes) override {
    return std::make_unique<MemoryTransfer>(board_, MemoryTransfer::Route{rank_, peer, tag}, true,
                                            const_cast<void*>(data), bytes);
  }

  std::unique_ptr<Transfer> receive(int peer, int tag, void* data, size_t bytes) override {
    return std::make_unique<MemoryTransfer>(board_, MemoryTransfer::Route{peer, rank_, tag}, false,
                                            data, bytes);
  }

  void disconnect() override {
    const std::lock_guard lock(board_->mutex);
    board_->disconnected[rank_] = true;
    for (MemoryTransfer* transfer : board_->unmatched) transfer->notify();
  }

 private:
  const std::shared_ptr<Switchboard> board_;
  const int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Network>> connect_in_memory(int ranks) {
  const auto board = std::make_shared<Switchboard>();
  board->disconnected.resize(ranks);
  std::vector<std::unique_ptr<Network>> ends;
  for (int rank = 0; rank < ranks; ++rank) {
    ends.push_back(std::make_unique<MemoryNetwork>(board, rank));
  }
  return ends;
}

}  // namespace torch_ext::comm
