// Which ranks of a group run on which host, as one rank sees it. A rank's local rank is its index
// on its host, and local rank 0 is the host's leader.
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
        local_ranks_.push_back(-1);
      }
    }
    while (std::ssize(global_ranks_) < size()) global_ranks_.push_back(global_ranks_.size());
    for (size_t local_rank = 0; local_rank < host_ranks().size(); ++local_rank)
      local_ranks_.at(host_ranks()[local_rank]) = local_rank;
  }

  int rank() const { return rank_; }
  int size() const { return local_ranks_.size(); }
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  int host() const { return host_; }
  const std::vector<int>& global_ranks() const { return global_ranks_; }

  // The ranks on this host, this one included, indexed by local rank.
  const std::vector<int>& host_ranks() const { return hosts_[host_]; }
  int local_size() const { return host_ranks().size(); }
  int local_rank() const { return local_ranks_[rank_]; }
  // Negative for a rank on another host.
  int local_rank_of(int rank) const { return local_ranks_[rank]; }

  // For error messages, which use the global rank, as the launcher's logs do.
  std::string name(int rank) const {
    const int global = global_ranks_[rank];
    const std::string text = "rank " + std::to_string(global);
    return global == rank ? text : text + " (number " + std::to_string(rank) + " in the group)";
  }

 private:
  int rank_, host_ = 0;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> global_ranks_, local_ranks_;
};

}  // namespace torch_ext::comm
