// Cuts a line into the pieces that block.h describes. A `place` is a step, counted in the direction
// of the scan, so that a reverse scan is a forward one over the mirrored line.
#pragma once

#include <algorithm>

#include "cpu/kernels/scan/resets.h"
#include "plan/scan.h"

namespace torch_ext::cpu::TORCH_EXT_ISA {

class PieceCursor {
 public:
  // Blocks end on a multiple of `grid`, kStride or kTile, from the start of their segment.
  PieceCursor(const ScanPlan& plan, int64_t grid) : plan_(plan), grid_(grid) {}

  int64_t place() const { return place_; }

  // Makes pieces also end before each reset in `mask`, which is one line of the reset mask.
  void follow(const Stream& mask) {
    if (mask.data != mask_.data) place_ = last_reset_ = 0;
    mask_ = mask;
  }

  // Moves to the last place, at or before `limit`, at which a block may end.
  void seek(int64_t limit) {
    segment_ = 0;
    for (int64_t after = limit == 0 ? 0 : plan_.segments; after - segment_ > 1;) {
      const int64_t middle = (segment_ + after) / 2;
      (boundary(middle) <= limit ? segment_ : after) = middle;
    }
    if (mask_.data != nullptr) {
      if (limit < place_) place_ = last_reset_ = 0;
      last_reset_ =
          std::max(last_reset_, find_last_reset(mask_, place_, std::min(limit + 1, plan_.length)));
    }
    place_ = limit - ((limit - start()) & (grid_ - 1));
  }

  void rewind_segment() { place_ = start(); }
  void skip(int64_t count) { place_ += count; }

  // Writes the pieces from the current place to at most `limit`, and returns a pointer past the
  // last. Pieces break at multiples of `depth` from the start of their segment.
  Piece* cut(int64_t limit, int64_t depth, Piece* piece) {
    const int64_t origin = place_, last_segment = plan_.segments - 1;
    int64_t place = place_, segment = segment_;
    int64_t begin = start(), end = boundary(segment + 1);
    while (place < limit) {
      while (end <= place) {
        begin = end;
        end = boundary(++segment + 1);
      }
      bool is_reset = false;
      int64_t restart = end;
      if (mask_.data != nullptr) {
        is_reset = mask_.data[place * mask_.step_bytes] != 0;
        if (is_reset) begin = last_reset_ = place;
        restart = find_reset(mask_, place + 1, std::min(end, limit + 1));
      }
      const int64_t stop = restart <= limit ? restart : place + ((limit - place) & -grid_);
      if (stop == place) break;
      const int64_t number = plan_.reverse ? last_segment - segment : segment;
      const auto add = [&](int64_t next, bool ends) {
        const bool starts = place == begin;
        const auto phase =
            static_cast<uint8_t>(starts ? 0 : ((place - begin - 1) & (kTile - 1)) + 1);
        *piece++ = {number,
                    static_cast<int32_t>(place - origin),
                    static_cast<int32_t>(next - place),
                    phase,
                    starts,
                    ends,
                    starts && is_reset};
        place = next;
      };
      // Only the first and the last piece can be shorter than `depth`.
      for (int64_t next = place + depth - ((place - begin) & (depth - 1)); next < stop;
           next += depth)
        add(next, false);
      add(stop, stop == end);
    }
    place_ = place;
    segment_ = segment;
    return piece;
  }

  // Where a segment starts, in scan order.
  int64_t boundary(int64_t index) const {
    if (plan_.offsets == nullptr) return index * plan_.length;
    if (plan_.reverse) index = plan_.segments - index;
    const int64_t offset = plan_.offsets_dtype == DType::Int32
                               ? static_cast<const int32_t*>(plan_.offsets)[index]
                               : static_cast<const int64_t*>(plan_.offsets)[index];
    return plan_.reverse ? plan_.length - offset : offset;
  }

 private:
  int64_t start() const { return std::max(boundary(segment_), last_reset_); }

  const ScanPlan& plan_;
  int64_t grid_;
  int64_t place_ = 0, segment_ = 0;
  Stream mask_;
  int64_t last_reset_ = 0;  // No other reset lies between this one and place_.
};

}  // namespace torch_ext::cpu::TORCH_EXT_ISA
