// Segment boundaries, counted in the direction of the scan.
#pragma once

#include "cuda/vendor.h"

namespace torch_ext::gpu {

// Whatever the offsets hold, every search ends, and returns the number of a segment.
struct Segments {
  const void* offsets;  // Null where each line is one segment.
  int64_t count;
  int64_t length;
  bool wide;  // Whether the offsets are int64, and not int32.
  bool reverse;

  // Asserts that the offsets are valid. Each thread of the grid checks every step-th, from `first`.
  TORCH_EXT_DEVICE void check(int64_t first, int64_t step) const {
    TORCH_EXT_NOT_UNROLLED
    for (int64_t i = first; i <= count; i += step) {
      const bool is_valid = (i > 0 || offset(0) == 0) &&
                            (i < count ? offset(i) <= offset(i + 1) : offset(i) == length);
      TORCH_EXT_KERNEL_ASSERT(
          is_valid, "torch_ext: offsets must run from 0 to the length without decreasing");
    }
  }

  // Steps that the scan has taken when a segment starts.
  TORCH_EXT_DEVICE int64_t start_of(int64_t segment) const {
    const int64_t raw = offset(reverse ? count - segment : segment);
    const int64_t boundary = raw < 0 ? 0 : raw > length ? length : raw;
    return reverse ? length - boundary : boundary;
  }

  // Turns a segment's number in the direction of the scan into its index in the tensors.
  TORCH_EXT_DEVICE int64_t along_axis(int64_t segment) const {
    return reverse ? count - 1 - segment : segment;
  }

  // The segment that holds a step, given that the segment's number is in [low, high).
  TORCH_EXT_DEVICE int64_t find(int64_t step, int64_t low, int64_t high) const {
    while (high - low > 1) {
      const int64_t middle = low + (high - low) / 2;
      const bool is_past = start_of(middle) > step;
      low = is_past ? low : middle;
      high = is_past ? middle : high;
    }
    return low;
  }

  // The same, by exponential search, for a segment that is likely to be near `low`. Any number of
  // empty segments may lie between.
  TORCH_EXT_DEVICE int64_t find_after(int64_t step, int64_t low) const {
    int64_t leap = 1;
    for (; low + leap < count && start_of(low + leap) <= step; leap *= 2) low += leap;
    return find(step, low, low + leap < count ? low + leap : count);
  }

 private:
  TORCH_EXT_DEVICE int64_t offset(int64_t i) const {
    return wide ? static_cast<const int64_t*>(offsets)[i] : static_cast<const int32_t*>(offsets)[i];
  }
};

}  // namespace torch_ext::gpu
