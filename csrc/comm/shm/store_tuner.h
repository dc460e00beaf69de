// Chooses whether a rank writes the data that its peers will read with ordinary stores or with
// streaming (non-temporal) ones, which bypass the caches.
//
// Between cores that share a cache, ordinary stores are up to twice as fast. Between chiplets or
// sockets, where each cache line must first be taken back from its last reader, streaming is
// faster. A virtual machine hides which case holds, and it changes as ranks move, so both ways are
// timed now and then. The unit of timing is a window: a few rounds of a schedule. All ranks count
// the same windows, so they try the same way at the same time. The choice changes no result.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace torch_ext::comm {

class StoreTuner {
 public:
  bool timing() const { return window_ < 2 * kTrial; }
  bool stream() const { return timing() ? window_ >= kTrial : streaming_won_; }

  // `cost` is the window's time per byte. It matters only while timing().
  void end_window(double cost) {
    if (timing()) costs_[window_] = cost;
    window_ = (window_ + 1) % kPeriod;
    if (window_ == 2 * kTrial) streaming_won_ = median(kTrial) < median(0);
  }

 private:
  // Lengths in windows. Each period starts with a trial of ordinary stores and one of streaming. A
  // trial's first kSettling windows do not count, since the caches are as the other way left them.
  static constexpr int kSettling = 2, kTrial = kSettling + 5, kPeriod = 512;

  double median(int trial) {
    const auto first = costs_.begin() + trial + kSettling, last = costs_.begin() + trial + kTrial;
    std::sort(first, last);
    return first[(last - first) / 2];
  }

  std::array<double, 2 * kTrial> costs_{};
  int window_ = 0;
  bool streaming_won_ = false;
};

}  // namespace torch_ext::comm
