// Chooses how a rank writes what its peers will read: through the caches, or past them.
//
// Between cores that share a cache, the first is up to twice as fast. Between chiplets or sockets,
// where each line must first be taken back from its last reader, the second is. Which case holds is
// hidden from a virtual machine, and changes as ranks move, so both are timed now and then. Ranks
// count the same stretches of rounds, so they all try the same way at once. No bit of a result
// depends on it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace torch_ext::comm {

class StoreTrial {
 public:
  bool timing() const { return stretch_ < 2 * kTrial; }
  bool stream() const { return timing() ? stretch_ >= kTrial : streaming_won_; }

  // `cost` is the stretch's time per byte. It matters only while timing().
  void end_stretch(double cost) {
    if (timing()) costs_[stretch_] = cost;
    stretch_ = (stretch_ + 1) % kPeriod;
    if (stretch_ == 2 * kTrial) streaming_won_ = median(kTrial) < median(0);
  }

 private:
  // A trial's first stretches still find the lines as the other way left them.
  static constexpr int kSettling = 2, kTrial = kSettling + 5, kPeriod = 512;

  double median(int trial) {
    const auto first = costs_.begin() + trial + kSettling, last = costs_.begin() + trial + kTrial;
    std::sort(first, last);
    return first[(last - first) / 2];
  }

  std::array<double, 2 * kTrial> costs_{};
  int stretch_ = 0;
  bool streaming_won_ = false;
};

}  // namespace torch_ext::comm
