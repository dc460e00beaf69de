// A scan as a kernel receives it: checked, allocated and not empty.
#pragma once

#include "math/scan/kind.h"
#include "plan/layout.h"

namespace torch_ext {

struct ScanPlan {
  // kInput + i is the operator's input i.
  enum Role { kOutput, kPositions, kInitial, kInput, kRoles = kInput + 3 };

  struct Operand {
    void* data = nullptr;  // Null if the scan has no such operand.
    DType dtype = DType::Bool;
    // Elements from one position to the next; for kInitial, from one segment to the next.
    int64_t step = 0;
  };

  // kOutput has function.dtype, and kPositions is int64. Input 0 is first cast to function.dtype,
  // as torch's `dtype=` does; the other operands go straight to the accumulator. The output may
  // be input 0 itself, and overlaps nothing else.
  ScanFunction function;
  Operand operand[kRoles];

  bool exclusive = false;
  bool reverse = false;

  int64_t length = 0;
  Layout<kRoles> lines;  // Every dimension but the scanned one.

  // Null, or segments + 1 contiguous int32 or int64 boundaries at which every line restarts. On
  // the CPU they are known to run from 0 to length without decreasing. A GPU kernel must assert
  // that itself, and stay in bounds whatever they hold.
  const void* offsets = nullptr;
  DType offsets_dtype = DType::Int64;
  int64_t segments = 1;
};

}  // namespace torch_ext
