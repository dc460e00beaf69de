// A group's ranks, as one of them sees them. A rank's seat is its position on its host, and the
// rank in seat 0 leads the host.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace torch_ext::comm {

class Members {
 public:
  // `global_ranks` holds each rank's number in the whole job, or nothing if that is the same.
  Members(int rank, std::vector<std::vector<int>> hosts, std::vector<int> global_ranks = {})
      : rank_(rank), hosts_(std::move(hosts)), global_ranks_(std::move(global_ranks)) {
    for (size_t host = 0; host < hosts_.size(); ++host) {
      for (int member : hosts_[host]) {
        if (member == rank) host_ = host;
        seats_.push_back(-1);
      }
    }
    for (size_t seat = 0; seat < neighbours().size(); ++seat) seats_.at(neighbours()[seat]) = seat;
  }

  int rank() const { return rank_; }
  int size() const { return seats_.size(); }
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  int host() const { return host_; }

  // The ranks on this host, this one included, by seat.
  const std::vector<int>& neighbours() const { return hosts_[host_]; }
  int seats() const { return neighbours().size(); }
  int seat() const { return seats_[rank_]; }
  int seat_of(int rank) const { return seats_[rank]; }  // Negative for a rank on another host.

  // Messages use the number that the launcher's logs do.
  std::string name(int rank) const {
    const int global = global_ranks_.empty() ? rank : global_ranks_[rank];
    const std::string text = "rank " + std::to_string(global);
    return global == rank ? text : text + " (number " + std::to_string(rank) + " in the group)";
  }

 private:
  int rank_, host_ = 0;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> global_ranks_, seats_;
};

}  // namespace torch_ext::comm
